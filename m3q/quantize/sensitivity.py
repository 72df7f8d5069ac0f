"""The measuring pass: what rounding each matrix would cost, and each layer's output Hessian.

It runs forward with each layer's input set aside on disk, then backward, and resumes by layer. Rounding errors act as
independent noise, so an error `e` in weight `[o, i]` costs a KL of `e² / 2 * Σ_tokens gradient[o]² * input[i]²`.
Nothing is fitted to the tokens, so nothing overfits them.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch

from m3q.checkpoint.store import Store
from m3q.configs.measurement import DenseCosts, LayerCosts, Measurement
from m3q.configs.progress import Progress
from m3q.distributed.store import SharedStore
from m3q.formats.base import Scheme
from m3q.models.architecture import Architecture
from m3q.models.layer import Dispatch, Layer, require_finite_output
from m3q.models.stream import Head, StreamedModel
from m3q.quantize.dense_costs import HeadMeter, LayerMeter, embedding_costs, group_sensitivity
from m3q.quantize.device import kernels_for
from m3q.quantize.hessian import damped, direction_gram

_INPUT = "measure/passing/input-{}.safetensors".format
_GRADIENT = "measure/passing/gradient-{}.safetensors".format  # at the layer's input
_COSTS = "measure/costs-{}.json".format
_HESSIAN = "measure/metric-{}.safetensors".format
_HEAD_HESSIAN = "measure/head-hessian.safetensors"
_LOGIT_TOKENS = 512
_DENSE = "dense"  # in a record of costs, beside the fields of `LayerCosts`


def measure(
    stream: StreamedModel,
    windows: torch.Tensor,
    scheme: Scheme | None,
    dense_group_size: int | None,
    seed: int,
    store: SharedStore,
    progress: Progress,
) -> Measurement | None:
    """Leave the Hessians in the store. With a `scheme`, return the costs at each bit width of its format.

    With a `dense_group_size` as well, those of dense matrices, the head and the embedding are among them.
    """
    architecture = stream.model.architecture
    if store.ask(lambda work: _lacks_dense_costs(work, architecture)):
        dense_group_size = None
    results = result_names(architecture, with_costs=bool(scheme), with_dense=bool(dense_group_size))
    first, end = min(results), architecture.layers
    done = store.ask(lambda work: _measured_from(work, results))
    if done > first:
        reached = store.ask(lambda work: next((n for n in range(done, end + 1) if work.has(_GRADIENT(n))), None))
        hidden = _forward(stream, windows, range(first, end + 1 if reached is None else reached), store, progress)
        if hidden is not None:
            _through_head(stream, hidden, dense_group_size, seed, store)
        del hidden
        _backward(stream, range(first, end if reached is None else reached), scheme, dense_group_size, store, progress)
    store.ask(lambda work: work.discard("measure/passing"))
    return store.ask(lambda work: _load_costs(work, results, scheme)) if scheme else None


def result_names(architecture: Architecture, *, with_costs: bool, with_dense: bool) -> dict[int, list[str]]:
    """What the pass leaves in the store, for each layer that it must reach. The head counts as a layer."""
    first, end = architecture.moe_layers[0], architecture.layers
    names = {index: [_HESSIAN(index)] if index >= first else [] for index in range(0 if with_dense else first, end)}
    names |= {end: [_HEAD_HESSIAN]} if with_dense else {}
    for index in names if with_dense else architecture.moe_layers if with_costs else ():
        names[index].append(_COSTS(index))
    return names


def is_measured(store: Store, architecture: Architecture) -> bool:
    results = result_names(architecture, with_costs=False, with_dense=False)
    return _measured_from(store, results) == min(results)


def _measured_from(store: Store, results: Mapping[int, Sequence[str]]) -> int:
    """The lowest layer from which on all results are there and undamaged."""
    lacking = (index for index in sorted(results, reverse=True) if not all(map(store.has, results[index])))
    return next(lacking, min(results) - 1) + 1


def _lacks_dense_costs(store: Store, architecture: Architecture) -> bool:
    """Whether a release that measured only experts began this pass. Its run needs no more."""
    names = map(_COSTS, architecture.moe_layers)
    return any(store.has(name) and _DENSE not in store.load_record(name) for name in names)


def _load_costs(store: Store, results: Mapping[int, Sequence[str]], scheme: Scheme) -> Measurement:
    records = {index: store.load_record(_COSTS(index)) for index, names in results.items() if _COSTS(index) in names}
    dense = tuple(DenseCosts(**entry) for record in records.values() for entry in record.pop(_DENSE, ()))
    layers = {index: LayerCosts(**record) for index, record in records.items() if record}
    return Measurement({}, layers, scheme.format.bit_widths, dense)


def _cost_record(experts: LayerCosts | None, dense: Sequence[DenseCosts] | None) -> dict[str, Any]:
    return (asdict(experts) if experts else {}) | ({} if dense is None else {_DENSE: list(map(asdict, dense))})


def output_hessian(store: SharedStore, layer: int, device: torch.device) -> torch.Tensor:
    """Load a layer's output Hessian, `[hidden, hidden]`."""
    return store.load_tensor(_HESSIAN(layer), device)


def head_hessian(store: Store, device: torch.device) -> torch.Tensor | None:
    """Load the head's input Hessian, if it was measured."""
    return store.load_tensor(_HEAD_HESSIAN, device) if store.has(_HEAD_HESSIAN) else None


def _load(store: SharedStore, name: str, stream: StreamedModel) -> torch.Tensor:
    return store.load_tensor(name, stream.device).to(stream.dtype)  # the run may have begun on another kind of CPU


def _forward(
    stream: StreamedModel, windows: torch.Tensor, wanted: range, store: SharedStore, progress: Progress
) -> torch.Tensor | None:
    """Save the inputs of these layers. The head counts as a layer, and its input is returned instead."""
    layers, count = stream.model.architecture.layers, wanted.stop
    saved = store.ask(lambda work: [index for index in range(min(count, layers)) if work.has(_INPUT(index))])
    if not (missing := [index for index in wanted if index not in saved]):
        return None
    start = max((index for index in saved if index < missing[0]), default=0)
    hidden = _load(store, _INPUT(start), stream) if start else stream.embed(windows)
    with store.writer() as later:
        for index in progress.track("Measuring, forward", range(start, min(missing[-1] + 1, layers)), layers):
            if index not in saved:
                later(Store.save_tensor, _INPUT(index), store.copy_to_write(hidden))
            require_finite_output(stream.layer(index)(hidden), index)
    return hidden if count > layers else None


def _through_head(
    stream: StreamedModel, hidden: torch.Tensor, dense_group_size: int | None, seed: int, store: SharedStore
) -> None:
    """Turn the last hidden states into their gradient, in place, and save it.

    Each window has its own seed, so the number of ranks does not matter.
    """
    head, end = stream.head(), stream.model.architecture.layers
    meter = HeadMeter(head, dense_group_size) if dense_group_size else None
    for number in range(len(hidden))[stream.ranks.rows(len(hidden))]:
        hidden[number] = head_gradient(head, hidden[number], hash((seed, number)) % 2**63, meter)
    with store.writer() as later:
        if meter:
            costs, hessian = meter.results(hidden.shape[:2].numel(), stream.ranks)
            later(Store.save_tensor, _HEAD_HESSIAN, hessian)
            later(Store.save_record, _COSTS(end), _cost_record(None, [costs]))
        later(Store.save_tensor, _GRADIENT(end), stream.ranks.all_gather_rows(hidden))


def _backward(
    stream: StreamedModel,
    layers: range,
    scheme: Scheme | None,
    dense_group_size: int | None,
    store: SharedStore,
    progress: Progress,
) -> None:
    architecture, first, ranks = stream.model.architecture, layers.start, stream.ranks
    gradient = _load(store, _GRADIENT(layers.stop), stream)
    # Fewer tokens give a noisier Hessian, which is then trusted less.
    damping = 0.6 * (gradient.shape[-1] / gradient.shape[:2].numel()) ** 0.5

    def commit(
        work: Store, index: int, hessian: torch.Tensor | None, costs: dict[str, Any], passed_on: torch.Tensor
    ) -> None:
        if costs:
            work.save_record(_COSTS(index), costs)
        if hessian is not None:
            work.save_tensor(_HESSIAN(index), hessian)
        if index > first:
            work.save_tensor(_GRADIENT(index), passed_on)
        work.discard(_GRADIENT(index + 1))
        work.discard(_INPUT(index))

    with store.writer() as later:
        for index in progress.track("Measuring, backward", layers[::-1], architecture.layers - first):
            hessian = None
            if index >= architecture.moe_layers[0]:
                hessian = damped(ranks.all_reduce(direction_gram(ranks.own(gradient).flatten(0, 1))), damping).cpu()
            layer = stream.layer(index, then=index - 1)
            costs = _measure_layer(layer, _load(store, _INPUT(index), stream), gradient, scheme, dense_group_size)
            later(commit, index, hessian, costs, store.copy_to_write(gradient))


def _measure_layer(
    layer: Layer, hidden: torch.Tensor, gradient: torch.Tensor, scheme: Scheme | None, dense_group_size: int | None
) -> dict[str, Any]:
    """Run `step_back`, and return the layer's record of costs. The first layer's has the embedding's too."""
    meter = LayerMeter(layer, dense_group_size) if dense_group_size else None
    with meter.watching(hidden.shape[1]) if meter else nullcontext():
        experts = step_back(layer, hidden, gradient, scheme)
    require_finite_output(gradient, layer.index)
    if not meter or not dense_group_size:
        return _cost_record(experts, None)
    embedding = [] if layer.index else [embedding_costs(hidden, gradient, dense_group_size)]
    return _cost_record(experts, embedding + meter.costs(hidden.shape[:2].numel()))


def head_gradient(head: Head, window: torch.Tensor, seed: int, meter: HeadMeter | None = None) -> torch.Tensor:
    """Draw a gradient `g` such that a small change `d` of the hidden states costs a KL of `(g·d)² / 2` on average.

    The next-token loss would serve if the text were the model's own. This probe has the same covariance,
    `diag(p) - p pᵀ`, on any text, and has none of the rare huge values that unlikely tokens give.
    """
    generator = torch.Generator(window.device).manual_seed(seed)
    gradients = []
    for piece in window.flatten(0, -2).split(_LOGIT_TOKENS):
        with torch.enable_grad():
            logits = head(leaf := piece.detach().requires_grad_())
        odds = logits.detach().softmax(-1)
        probe = torch.empty_like(odds).random_(2, generator=generator).mul_(2).sub_(1).mul_(odds.sqrt())
        probe -= odds * probe.sum(-1, keepdim=True)
        gradients += torch.autograd.grad(logits, leaf, probe)
        if meter:
            meter.add(piece, probe)
    return torch.cat(gradients).view_as(window)


def step_back(layer: Layer, hidden: torch.Tensor, gradient: torch.Tensor, scheme: Scheme | None) -> LayerCosts | None:
    """Given the layer's input, turn the gradient at its output into that at its input, in place.

    With a scheme, it also predicts what each expert would cost in its format.
    """
    costs, upstream = None, [gradient]
    if layer.has_experts and (dispatch := layer.run_without_experts(hidden.clone())):
        costs, grad_inputs, grad_weights = _through_experts(layer, dispatch, gradient.flatten(0, 1), scheme)
        upstream += [grad_inputs.view_as(hidden), grad_weights.view(*hidden.shape[:2], -1)]

    for batch, *given in zip(*map(layer.batches, [hidden, *upstream]), strict=True):
        with torch.enable_grad():
            output, routed = layer.run_batch(leaf := batch.detach().requires_grad_())
        outputs = [output, routed.inputs, routed.weights] if routed else [output]
        given_flat = [piece.view_as(value) for piece, value in zip(given, outputs, strict=True)]
        given[0].copy_(torch.autograd.grad(outputs, leaf, given_flat)[0])
    layer.ranks.all_gather_rows(gradient)
    return costs


def _through_experts(
    layer: Layer, dispatch: Dispatch, gradient: torch.Tensor, scheme: Scheme | None
) -> tuple[LayerCosts | None, torch.Tensor, torch.Tensor]:
    """The costs, and gradients for the inputs and routing weights. By hand: autograd would keep every expert."""
    grad_inputs, grad_weights = torch.zeros_like(dispatch.inputs), torch.zeros_like(dispatch.weights)
    costs = torch.zeros(2, dispatch.experts, len(scheme.format.bit_widths) if scheme else 1, device=layer.device)
    for number, expert in layer.experts(layer.own_experts(dispatch)):
        sensitivities = [w.new_zeros(len(w), _groups(w, scheme)).float() for w in expert] if scheme else []
        for tokens, slots, weights in dispatch.assignments[number].pieces():
            inputs, grad_output, weights = dispatch.inputs[tokens], gradient[tokens], weights.to(layer.dtype)
            intermediate, slopes = layer.architecture.activation.with_slopes(inputs @ expert.gate_up.T)
            grad_intermediate = grad_output @ expert.down
            grad_weights.view(-1)[slots] = (grad_intermediate * intermediate).sum(-1, dtype=torch.float32)
            grad_gate_up = slopes.mul_(grad_intermediate.mul_(weights).unsqueeze(1)).flatten(1)
            grad_inputs.index_add_(0, tokens, grad_gate_up @ expert.gate_up)
            if scheme:
                sensitivities[0] += group_sensitivity(inputs, grad_gate_up, scheme.group_size)
                sensitivities[1] += group_sensitivity(intermediate * weights, grad_output, scheme.group_size)
        if scheme:
            pairs, kernels = zip(expert, sensitivities, strict=True), kernels_for(layer.device)
            costs[:, number] = torch.stack([scheme.format.expected_errors(*pair, kernels) for pair in pairs])
            costs[0, number] *= scheme.format.gate_up_discount

    for total in (costs, grad_inputs, grad_weights):
        layer.ranks.all_reduce(total)
    gate_up, down = (costs / len(gradient)).tolist()
    return LayerCosts(dispatch.token_counts(), gate_up, down) if scheme else None, grad_inputs, grad_weights


def _groups(weight: torch.Tensor, scheme: Scheme) -> int:
    """The groups in a row. In a format that has none, the row counts as one."""
    return weight.shape[1] // scheme.group_size if scheme.group_size else 1
