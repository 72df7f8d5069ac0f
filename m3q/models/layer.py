"""One decoder layer: transformers' own module, with its routed experts taken out and read on demand.

An M3 layer's experts are 14.5 GB and the rest is 0.3 GB. Visiting one expert at a time, with all of its
tokens, reads each once and keeps none.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from m3q.distributed.group import ALONE, ProcessGroup
from m3q.errors import InputError
from m3q.models.index import split_name
from m3q.models.model import Model, Rounding, is_finite
from m3q.models.roles import DENSE_KINDS, DOWN, GATE_UP, MXFP8_KINDS, Kind, Role

READ_AHEAD = 8  # experts on their way to a GPU; one thread cannot fill the link
_BATCH_TOKENS = 4096
_EXPERT_TOKENS = 16384

Product = Callable[[torch.Tensor], torch.Tensor]


class Expert(NamedTuple):
    gate_up: torch.Tensor  # [2 * width, hidden]
    down: torch.Tensor  # [hidden, width]


class Assignment(NamedTuple):
    """The tokens that chose one expert."""

    tokens: torch.Tensor
    slots: torch.Tensor  # positions in the flattened [tokens, top k] routing
    weights: torch.Tensor  # F32 [tokens, 1]: what the expert's output is multiplied by

    def pieces(self) -> Iterator["Assignment"]:
        """Parts of bounded size: one expert may get every token."""
        for start in range(0, len(self.tokens), _EXPERT_TOKENS):
            yield Assignment(*(column[start : start + _EXPERT_TOKENS] for column in self))


@dataclass(frozen=True)
class Dispatch:
    """What the router hands to the experts."""

    inputs: torch.Tensor  # [tokens, hidden]
    choices: torch.Tensor  # [tokens, top k]
    weights: torch.Tensor  # F32 [tokens, top k], the family's gain included
    experts: int

    @cached_property
    def assignments(self) -> list[Assignment]:
        flat = self.choices.flatten()
        counts = torch.bincount(flat, minlength=self.experts).tolist()
        top_k, weights = self.choices.shape[1], self.weights.flatten()
        by_expert = flat.argsort(stable=True).split(counts)
        return [Assignment(slots // top_k, slots, weights[slots, None]) for slots in by_expert]

    @cached_property
    def peak(self) -> torch.Tensor:
        """The largest magnitude among the inputs."""
        return torch.linalg.vector_norm(self.inputs, torch.inf)

    def token_counts(self) -> list[int]:
        return [len(assignment.tokens) for assignment in self.assignments]

    def chosen_experts(self) -> list[int]:
        return [number for number, count in enumerate(self.token_counts()) if count]


def require_finite_output(tensor: torch.Tensor, layer: int) -> None:
    if not is_finite(tensor):
        raise InputError(
            f"Layer {layer} gives NaN or infinite values on the calibration data, though its weights are "
            "finite. The source or its config.json is damaged: download it again."
        )


def _unchanged(inputs: torch.Tensor) -> torch.Tensor:
    return inputs


def _round_input(rounding: Rounding, linear: nn.Module, given: tuple[torch.Tensor]) -> torch.Tensor:
    return rounding(given[0])


class _Recorder(nn.Module):
    """Stands where the experts were: it keeps their arguments and adds nothing to the layer's output."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    def forward(self, inputs: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        self.calls.append((inputs, choices, weights))
        return torch.zeros_like(inputs)


class Layer:
    def __init__(
        self,
        model: Model,
        index: int,
        module: nn.Module,
        arguments: Callable[[int, int], dict[str, Any]],
        device: torch.device,
        dtype: torch.dtype,
        ranks: ProcessGroup = ALONE,
    ) -> None:
        """`module` has no weights yet. `arguments(first, count)` gives the masks and positions of those windows."""
        self.model, self.index, self.module = model, index, module
        self.device, self.dtype, self.ranks = device, dtype, ranks
        self.architecture = model.architecture
        self.has_experts = index in model.architecture.moe_layers
        self._arguments = arguments
        self._recorder = _Recorder()
        if self.has_experts:
            block = module.get_submodule(model.family.moe_block)
            block.experts = self._recorder
            self.router = block.get_submodule(model.family.router)
            self.router.register_forward_pre_hook(lambda _, given: (given[0].float(), *given[1:]))

        state = {}
        self.dense_linears: dict[Role, nn.Module] = {}
        for name in module.state_dict():
            path = split_name(name)[0]
            role = model.family.layer_role(index, path)
            if role is None:
                raise RuntimeError(f"this release of transformers has a weight unknown to m3q: {name}")
            # M3's routing biases lie near 16, where BF16 steps by 0.125 and would change the choices.
            state[name] = model.weight(role, device).to(torch.float32 if role.kind is Kind.ROUTER else dtype)
            if role.kind in DENSE_KINDS:
                self.dense_linears[role] = module.get_submodule(path)
            if role.kind in MXFP8_KINDS and (rounding := model.input_rounding(role, device)):
                module.get_submodule(path).register_forward_pre_hook(partial(_round_input, rounding))
        module.load_state_dict(state, assign=True)
        module.requires_grad_(False)
        # How a server rounds the inputs of the experts' gate+up and of their down, if it does.
        stacks = (Role(Kind.EXPERT, part, index) for part in (GATE_UP, DOWN))
        self.expert_roundings = [model.input_rounding(role, device) if self.has_experts else None for role in stacks]

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        """Advance `[windows, length, hidden]` through the layer, in place."""
        if dispatch := self.run_without_experts(hidden):
            self.add_experts(hidden, dispatch)
        return hidden

    def batches(self, hidden: torch.Tensor) -> Sequence[torch.Tensor]:
        """Split this rank's windows into batches."""
        own = self.ranks.own(hidden)
        return own.split(max(_BATCH_TOKENS // hidden.shape[1], 1)) if len(own) else ()

    def run_batch(self, batch: torch.Tensor, first: int = 0) -> tuple[torch.Tensor, Dispatch | None]:
        """The layer's output less the routed experts' share, and their work. Differentiable."""
        output = self.module(batch, **self._arguments(first, len(batch)))
        if not self.has_experts:
            return output, None
        inputs, choices, weights = self._recorder.calls.pop()
        gain, experts = self.architecture.routed_gain, self.architecture.experts
        return output, Dispatch(inputs, choices, weights * gain, experts)

    def run_without_experts(self, hidden: torch.Tensor) -> Dispatch | None:
        """Apply `run_batch` to all windows, with the output written over `hidden`. Each rank runs its share."""
        inputs = torch.empty_like(hidden) if self.has_experts else hidden
        routing, first = [], 0
        for batch, batch_inputs in zip(self.batches(hidden), self.batches(inputs), strict=True):
            output, dispatch = self.run_batch(batch, first)
            batch.copy_(output)
            first += len(batch)
            if dispatch:
                batch_inputs.copy_(dispatch.inputs.view_as(batch))
                routing.append((dispatch.choices, dispatch.weights))
        self.ranks.all_gather_rows(hidden)
        if not self.has_experts:
            return None
        if self.ranks.world_size > 1:
            shares = self.ranks.all_gather_object([[piece.cpu() for piece in pair] for pair in routing])
            routing = [(choices, weights) for share in shares for choices, weights in share]
        choices, weights = (torch.cat(pieces).to(self.device) for pieces in zip(*routing, strict=True))
        return Dispatch(self.ranks.all_gather_rows(inputs).flatten(0, 1), choices, weights, self.architecture.experts)

    def own_experts(self, dispatch: Dispatch | None) -> list[int]:
        """List the experts that this rank is to read and run."""
        unknown = [0] * (self.architecture.experts if self.has_experts else 0)
        return self.ranks.deal(dispatch.token_counts() if dispatch else unknown)

    def add_experts(self, hidden: torch.Tensor, dispatch: Dispatch) -> None:
        counts = dispatch.token_counts()
        with self.ranks.adding_to(hidden):
            for number, expert in self.experts([number for number in self.own_experts(dispatch) if counts[number]]):
                self.add_expert(hidden, dispatch, number, expert)

    def add_expert(self, hidden: torch.Tensor, dispatch: Dispatch, number: int, expert: Expert) -> None:
        self.add_products(hidden, dispatch, number, *(partial(nn.functional.linear, weight=w) for w in expert))

    def add_products(
        self, hidden: torch.Tensor, dispatch: Dispatch, number: int, gate_up: Product, down: Product
    ) -> None:
        round_inputs, round_intermediate = (rounding or _unchanged for rounding in self.expert_roundings)
        for tokens, _, weights in dispatch.assignments[number].pieces():
            intermediate = self.architecture.activation(gate_up(round_inputs(dispatch.inputs.index_select(0, tokens))))
            # A server rounds before it weighs, so the weight must not reach the rounding.
            hidden.flatten(0, 1).index_add_(0, tokens, down(round_intermediate(intermediate).mul_(weights)))

    def expert(self, number: int) -> Expert:
        roles = (Role(Kind.EXPERT, part, self.index, number) for part in (GATE_UP, DOWN))
        return Expert(*(self.model.weight(role, self.device).to(self.dtype) for role in roles))

    def experts(self, numbers: Sequence[int] | None = None) -> Iterator[tuple[int, Expert]]:
        """Read the experts one at a time: all of them, unless some are named."""
        if numbers is None:
            numbers = range(self.architecture.experts if self.has_experts else 0)
        if self.device.type == "cpu":
            yield from ((number, self.expert(number)) for number in numbers)
            return
        with ThreadPoolExecutor(READ_AHEAD) as pool:
            ahead: deque[Future[Expert]] = deque(pool.submit(self.expert, n) for n in numbers[:READ_AHEAD])
            for place, number in enumerate(numbers, READ_AHEAD):
                if place < len(numbers):
                    ahead.append(pool.submit(self.expert, numbers[place]))
                yield number, self._awaited(ahead.popleft(), number)

    def _awaited(self, reading: Future[Expert], number: int) -> Expert:
        with suppress(torch.OutOfMemoryError):  # the caller's last work held memory that is free by now
            return reading.result()
        return self.expert(number)
