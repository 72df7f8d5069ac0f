"""Quantize one layer: by plain rounding, or with m3q's own tuner."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

from m3q.configs.recipe import Tuning
from m3q.distributed.group import ProcessGroup
from m3q.formats.base import Scheme
from m3q.formats.quantizer import Quantized
from m3q.formats.table import PLAIN
from m3q.models.layer import Dispatch, Expert, Layer
from m3q.models.roles import DOWN, GATE_UP, Kind, Role
from m3q.quantize.drift import Drift
from m3q.quantize.expert_tokens import ExpertTokens
from m3q.quantize.experts import ExpertJob, ExpertTuner, TunedExpert
from m3q.quantize.hessian import damped, fast_f32_products, gram, with_extra_damping
from m3q.quantize.ldlq import ldlq
from m3q.quantize.tolerance import EXTRA_DAMPINGS, NO_DAMPING, largest_error, strays

Item = TypeVar("Item")
Result = TypeVar("Result")
_WRITE_TO_RESIDUAL = ("o", DOWN)
PLAINLY_ROUNDED_BITS = 8  # a dense matrix's error is then a thousandth of a 3-bit expert's, and not worth a pass


@dataclass(frozen=True)
class LayerTask:
    layer: Layer
    scheme_of: Callable[[Role], Scheme]
    # Takes each matrix as soon as it is done: unpacked, a layer's codes are too large to keep.
    emit: Callable[[Role, Quantized], None]
    seed: int
    watch: Callable[[Dispatch, int, Expert], None] | None = None  # is shown each rounded expert and its layer's tokens

    def expert_schemes(self, number: int) -> dict[Role, Scheme]:
        """Gate+up, then down."""
        roles = (Role(Kind.EXPERT, part, self.layer.index, number) for part in (GATE_UP, DOWN))
        return {role: self.scheme_of(role) for role in roles}

    @property
    def dense_schemes(self) -> dict[Role, Scheme]:
        """The schemes of the layer's other matrices that are to be rounded."""
        return {role: scheme for role in self.layer.dense_linears if (scheme := self.scheme_of(role)) != PLAIN}

    def apply_expert(self, hidden: torch.Tensor, dispatch: Dispatch, number: int, rounded: Expert) -> None:
        if self.watch:
            self.watch(dispatch, number, rounded)
        self.layer.add_expert(hidden, dispatch, number, rounded)


@dataclass
class LayerReport:
    """docs/formats.md defines the fields."""

    tokens: list[int] = field(default_factory=list)
    errors: dict[int, dict[str, float]] = field(default_factory=dict)  # for each expert that this rank rounded

    def gathered(self, ranks: ProcessGroup) -> dict[str, Any]:
        """Gather the ranks' reports: a list for each field that the engine filled, with an entry for each expert."""
        errors = {number: entry for share in ranks.all_gather_object(self.errors) for number, entry in share.items()}
        columns = {name: [errors[number][name] for number in sorted(errors)] for name in errors.get(0, ())}
        return ({"tokens": self.tokens} if self.tokens else {}) | columns


def weight_error(source: tuple[torch.Tensor, ...], rounded: tuple[torch.Tensor, ...]) -> float:
    """Squared error relative to the squared weights, over all of an expert's matrices."""
    error, whole = (
        torch.stack([torch.linalg.vector_norm(matrix, dtype=torch.float32) for matrix in matrices])
        .square()
        .sum()
        .item()
        for matrices in ([a - b for a, b in zip(source, rounded, strict=True)], source)
    )
    return error / whole if whole else 0.0


@dataclass
class Groups:
    size: int
    say: Callable[[str], None]

    def map(
        self, work: Callable[[Sequence[Item]], list[Result]], items: Iterator[Item]
    ) -> Iterator[tuple[Item, Result]]:
        """Apply `work` to batches of experts. It must be safe to repeat: running out of memory halves the batch."""
        waiting: list[Item] = []
        while waiting := [*waiting, *islice(items, max(self.size - len(waiting), 0))]:
            if results := self._attempt(work, waiting[: self.size]):
                while results:  # each is let go as soon as the caller has it
                    yield waiting.pop(0), results.pop(0)
            else:
                gc.collect()
                torch.cuda.empty_cache()

    def _attempt(self, work: Callable[[Sequence[Item]], list[Result]], group: Sequence[Item]) -> list[Result]:
        try:
            return work(group)
        except torch.OutOfMemoryError:
            if len(group) == 1:
                raise
        self.size = len(group) // 2
        self.say(f"Out of memory with {len(group)} experts at once. Going on with {self.size}.")
        return []


def round_layer(task: LayerTask, hidden: torch.Tensor | None, kernels: ModuleType) -> LayerReport:
    """Round a layer to nearest. `hidden` plays no part, but advances through it for the task to watch."""
    layer, report = task.layer, LayerReport()
    for role, scheme in task.dense_schemes.items():
        task.emit(role, _round_to_nearest(layer.dense_linears[role].get_parameter("weight"), scheme, kernels))
    dispatch = None if hidden is None else layer.run_without_experts(hidden)
    with layer.ranks.adding_to(hidden):
        for number, source in layer.experts(layer.own_experts(dispatch)):
            decoded = []
            for (role, scheme), weight in zip(task.expert_schemes(number).items(), source, strict=True):
                task.emit(role, rounded := _round_to_nearest(weight, scheme, kernels))
                decoded.append(rounded.decode(layer.dtype))
            report.errors[number] = {"weight_error": weight_error(source, tuple(decoded))}
            if hidden is not None and dispatch:
                task.apply_expert(hidden, dispatch, number, Expert(*decoded))
    report.tokens = dispatch.token_counts() if dispatch else []
    return report


def tune_layer(
    task: LayerTask,
    hidden: torch.Tensor,
    reference: torch.Tensor | None,
    output_hessian: torch.Tensor | None,
    tuning: Tuning,
    kernels: ModuleType,
    groups: Groups,
) -> LayerReport:
    """Tune a layer, and advance `hidden` (the quantized model's) and `reference` (the source's, on the host)."""
    layer = task.layer
    if output_hessian is None:
        output_hessian = torch.eye(hidden.shape[-1], device=layer.device)
    before_experts = None if reference is None else _advance_source(layer, reference)
    for role, weight in round_dense(layer, hidden, task.dense_schemes, output_hessian, tuning, kernels).items():
        layer.dense_linears[role].get_parameter("weight").copy_(weight.decode())
        task.emit(role, weight)
    dispatch = layer.run_without_experts(hidden)
    if dispatch is None:
        return LayerReport()

    drift = None
    if before_experts is not None:
        drift = Drift(before_experts.sub_(hidden).flatten(0, 1), output_hessian, layer.ranks, dispatch.experts)
    report = LayerReport(tokens=dispatch.token_counts())
    tuner = ExpertTuner(dispatch.inputs, layer.architecture.activation, output_hessian, tuning, kernels)

    def tune(group: Sequence[tuple[int, Expert]]) -> list[TunedExpert]:
        return tuner.tune([_job(task, dispatch, *member) for member in group], drift)

    with layer.ranks.adding_to(hidden):
        for (number, source), tuned in groups.map(tune, layer.experts(layer.own_experts(dispatch))):
            for role, weight in zip(task.expert_schemes(number), (tuned.gate_up, tuned.down), strict=True):
                task.emit(role, weight)
            rounded = Expert(tuned.gate_up.decode(layer.dtype), tuned.down.decode(layer.dtype))
            task.apply_expert(hidden, dispatch, number, rounded)
            report.errors[number] = {
                "weight_error": weight_error(source, rounded),
                "output_error": tuned.error,
                "output_error_before_descent": tuned.error_before_descent,
            }
    return report


def _advance_source(layer: Layer, reference: torch.Tensor) -> torch.Tensor:
    """Run the unquantized layer. Returns its output less the routed experts' share."""
    hidden = reference.to(layer.device)
    dispatch = layer.run_without_experts(hidden)
    before_experts = hidden.clone()
    if dispatch:
        layer.add_experts(hidden, dispatch)
    reference.copy_(hidden)
    return before_experts


def _job(task: LayerTask, dispatch: Dispatch, number: int, source: Expert) -> ExpertJob:
    # A seed for each expert, so that its result does not depend on how experts are grouped.
    seed = hash((task.seed, task.layer.index, number)) % 2**63
    sample = ExpertTokens.draw(dispatch.assignments[number], len(dispatch.inputs), seed)
    return ExpertJob(source, sample, *task.expert_schemes(number).values())


def round_dense(
    layer: Layer,
    hidden: torch.Tensor,
    schemes: Mapping[Role, Scheme],
    output_hessian: torch.Tensor,
    tuning: Tuning,
    kernels: ModuleType,
) -> dict[Role, Quantized]:
    hessians = _input_hessians(layer, hidden, [role for role in schemes if schemes[role].bits < PLAINLY_ROUNDED_BITS])
    rounded = {}
    for role, scheme in schemes.items():
        weight = layer.dense_linears[role].get_parameter("weight").detach()
        if role not in hessians:
            rounded[role] = _round_to_nearest(weight, scheme, kernels)
            continue
        hessian = damped(hessians.pop(role), (weight.shape[1] / hidden.shape[:2].numel()) ** 0.5)
        output_hessians = [output_hessian] if role.part in _WRITE_TO_RESIDUAL else []
        rounded[role] = tune_matrix(weight, role, scheme, hessian, output_hessians, tuning, kernels)
    return rounded


def tune_matrix(
    weight: torch.Tensor,
    role: Role,
    scheme: Scheme,
    hessian: torch.Tensor,
    output_hessians: Sequence[torch.Tensor],
    tuning: Tuning,
    kernels: ModuleType,
) -> Quantized:
    """Round a dense matrix by LDLQ, with as much more damping as keeps it within its tolerance."""
    for damping in (NO_DAMPING, *EXTRA_DAMPINGS):
        quantizer = scheme.format.quantizer([scheme], [weight], kernels)
        inputs = [with_extra_damping(hessian, damping.inputs)]
        outputs = [with_extra_damping(each, damping.outputs) for each in output_hessians]
        with fast_f32_products():
            rounded = ldlq([weight], inputs, outputs, quantizer, tuning).result(0)
        if not strays(rounded.decode(), weight, role.part, largest_error(scheme)):
            return rounded
    return _round_to_nearest(weight, scheme, kernels)


def _input_hessians(layer: Layer, hidden: torch.Tensor, roles: Sequence[Role]) -> dict[Role, torch.Tensor]:
    role_of = {layer.dense_linears[role]: role for role in roles}
    hessians = {
        role: torch.zeros(2 * linear.get_parameter("weight").shape[1:], device=layer.device)
        for linear, role in role_of.items()
    }

    def record(linear: nn.Module, given: tuple[torch.Tensor, ...]) -> None:
        hessians[role_of[linear]] += gram(given[0].flatten(0, -2))

    hooks = [linear.register_forward_pre_hook(record) for linear in role_of]
    for batch in layer.batches(hidden) if roles else ():
        layer.run_batch(batch)
    for hook in hooks:
        hook.remove()
    return {role: layer.ranks.all_reduce(hessian) for role, hessian in hessians.items()}


def _round_to_nearest(weight: torch.Tensor, scheme: Scheme, kernels: ModuleType) -> Quantized:
    return scheme.format.round_to_nearest(weight, scheme, kernels)
