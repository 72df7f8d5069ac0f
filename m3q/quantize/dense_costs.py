"""What rounding would cost in the dense matrices, the head and the embedding. The measuring pass feeds these."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from m3q.configs.measurement import DenseCosts
from m3q.configs.plan import EMBEDDING, HEAD, INTEGER_BIT_WIDTHS, DenseKey
from m3q.distributed.group import ProcessGroup
from m3q.formats.table import INT
from m3q.models.layer import Layer
from m3q.models.roles import Role
from m3q.models.sizes import dense_key
from m3q.models.stream import Head
from m3q.quantize.device import kernels_for
from m3q.quantize.hessian import damped, gram, product


def group_sensitivity(inputs: torch.Tensor, gradients: torch.Tensor, group_size: int) -> torch.Tensor:
    """F32 `[out, groups]`: the KL, summed over these tokens, of noise of variance one in a group of weights."""
    energy = inputs.square().unflatten(1, (-1, group_size or inputs.shape[1])).sum(-1)
    return product(gradients.square(), energy) / 2


class LayerMeter:
    """Sums the sensitivity of a layer's dense matrices while gradients pass through it.

    Attention carries one error to many tokens, so the gradients of a window's tokens are not independent, as an
    expert's are taken to be. Here a weight's gradient is summed over each window before it is squared.
    """

    def __init__(self, layer: Layer, group_size: int) -> None:
        self._layer, self._group_size = layer, group_size
        weights = {role: linear.get_parameter("weight") for role, linear in layer.dense_linears.items()}
        self._weights = {role: weight for role, weight in weights.items() if not weight.shape[1] % group_size}
        self._sums = {role: _no_sensitivity(weight, group_size) for role, weight in self._weights.items()}

    @contextmanager
    def watching(self, length: int) -> Iterator[None]:
        """Watch the passes on windows of this length."""

        def on_gradient(role: Role, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
            for window in zip(*(each.reshape(-1, length, each.shape[-1]) for each in (gradient, inputs)), strict=True):
                self._sums[role] += product(*window).square_().unflatten(1, (-1, self._group_size)).sum(-1) / 2

        def on_output(role: Role, linear: nn.Module, given: tuple[torch.Tensor], output: torch.Tensor) -> None:
            if output.requires_grad:
                output.register_hook(partial(on_gradient, role, given[0].detach()))

        with ExitStack() as hooks:
            for role in self._sums:
                hooks.enter_context(self._layer.dense_linears[role].register_forward_hook(partial(on_output, role)))
            yield

    def costs(self, tokens: int) -> list[DenseCosts]:
        """One entry for each fused group. Every rank must call it."""
        groups: dict[DenseKey, list[torch.Tensor]] = defaultdict(list)
        for role, weight in self._weights.items():
            if key := dense_key(role):
                groups[key].append(self._layer.ranks.all_reduce(_costs(weight, self._sums[role])))
        return [DenseCosts(*key, (torch.stack(found).sum(0) / tokens).tolist()) for key, found in groups.items()]


class HeadMeter:
    """Sums the head's sensitivity, and its input Hessian."""

    def __init__(self, head: Head, group_size: int) -> None:
        self._head, self._group_size = head, group_size
        self._sum = _no_sensitivity(head.weight, group_size)
        self._hessian = self._sum.new_zeros(2 * head.weight.shape[1:])

    def add(self, hidden: torch.Tensor, grad_logits: torch.Tensor) -> None:
        inputs = self._head.norm(hidden)
        self._sum += group_sensitivity(inputs, grad_logits, self._group_size) / self._head.divisor**2
        self._hessian += gram(inputs)

    def results(self, tokens: int, ranks: ProcessGroup) -> tuple[DenseCosts, torch.Tensor]:
        """The costs, and the damped Hessian on the host. Every rank must call it."""
        costs = ranks.all_reduce(_costs(self._head.weight, self._sum)) / tokens
        hessian = damped(ranks.all_reduce(self._hessian), (len(self._hessian) / tokens) ** 0.5)
        return DenseCosts(HEAD, None, costs.tolist()), hessian.cpu()


def embedding_costs(hidden: torch.Tensor, gradient: torch.Tensor, group_size: int) -> DenseCosts:
    """From the first layer's input and its gradient. That input is rows of the embedding, times a constant at most."""
    sums = [window.float().square().unflatten(1, (-1, group_size)).sum(-1) / 2 for window in gradient]
    rows = hidden.flatten(0, 1)
    return DenseCosts(EMBEDDING, None, (_costs(rows, torch.cat(sums)) / len(rows)).tolist())


def _no_sensitivity(weight: torch.Tensor, group_size: int) -> torch.Tensor:
    return torch.zeros(len(weight), weight.shape[1] // group_size, device=weight.device)


def _costs(weight: torch.Tensor, sensitivity: torch.Tensor) -> torch.Tensor:
    return INT.expected_errors(weight, sensitivity, kernels_for(weight.device), INTEGER_BIT_WIDTHS)
