"""The tuner's inner loops in plain torch. `triton_kernels` has the same functions for GPUs.

`half` is F32 `[batch]`: 2^(bits - 1) for each matrix. `is_fp4` puts E2M1 codes in place of integers.
"""

from collections.abc import Sequence

import torch

from m3q.formats import fp4
from m3q.formats.integer import signed_peak, storable
from m3q.formats.quantizer import FIXED_POINT_HALF
from m3q.formats.trellis.code import Code
from m3q.models.activation import Activation

SWEEP_COLUMNS = 32

round_to_fp4 = fp4.round_to_nearest


def search_rings(targets: torch.Tensor, doublings: torch.Tensor, codes: Sequence[Code]) -> torch.Tensor:
    """The trellis's Viterbi search, on the targets' device. It needs neither Triton nor a compiler."""
    # Imported late: only Linux has CUDA's bindings, and no other format needs numba.
    if targets.is_cuda:
        from m3q.kernels.trellis_search import cuda_search

        return cuda_search(targets, doublings, codes)
    from m3q.formats.trellis.viterbi import cpu_search

    return cpu_search(targets, doublings, codes)


def search_scales(
    groups: torch.Tensor, importance: torch.Tensor, half: torch.Tensor, ratios: torch.Tensor
) -> torch.Tensor:
    """For each group, the multiple of plain rounding's scale that gives the least weighted squared error.

    `groups` is `[batch, groups, group size, rows]`, `importance` `[batch, groups, group size]` and `ratios`
    `[batch, candidates]`. The result is `[batch, groups, rows]`.
    """
    scales = []
    for values, weights, limit, candidates in zip(groups, importance, half.tolist(), ratios, strict=True):
        plain = storable(signed_peak(values.mT) / -limit)
        positions = values / plain.unsqueeze(1)
        errors = []
        for ratio in candidates.tolist():
            codes = (positions / ratio).round_().clamp_(-limit, limit - 1)
            errors.append(weights.unsqueeze(1) @ torch.sub(positions, codes, alpha=ratio, out=codes).square_())
        scales.append(plain * candidates[torch.cat(errors, 1).min(1).indices])
    return torch.stack(scales)


def sweep(
    targets: torch.Tensor,
    values: torch.Tensor,
    scales: torch.Tensor,
    coupling: torch.Tensor,
    half: torch.Tensor,
    errors: torch.Tensor,
    is_fp4: bool = False,
) -> None:
    """Round columns in turn, each error moving the targets of those that follow. Fills `errors`.

    `coupling` is `[batch, columns, columns]`, strictly upper triangular; the rest are `[batch, columns, rows]`.
    """
    low, high = -half[:, None], half[:, None] - 1
    columns = zip(*(tensor.unbind(1) for tensor in (targets, values, scales, coupling, errors)), strict=True)
    for later, (target, value, scale, pull, error) in enumerate(columns, 1):
        codes = fp4.nearest(target / scale) if is_fp4 else (target / scale).round_().clamp_(low, high)
        torch.addcmul(value, codes, scale, value=-1, out=error)
        targets[:, later:].addcmul_(pull[:, later:, None], error.unsqueeze(1))


def activate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    return activation(gate_up)


def activation_gradient(gate_up: torch.Tensor, grad_intermediate: torch.Tensor, activation: Activation) -> torch.Tensor:
    return activation.with_slopes(gate_up)[1].mul_(grad_intermediate.unsqueeze(-2)).flatten(-2)


def sign_step(
    positions: torch.Tensor,
    scales: torch.Tensor,
    weights: torch.Tensor,
    gradients: torch.Tensor,
    half: torch.Tensor,
    rounding_rate: float,
    scale_rate: float,
    is_fp4: bool = False,
) -> None:
    """Move positions and scales against the signs of their gradients, then decode into `weights`. In place.

    Rounding passes the gradient straight through. `scales` is `[batch, out, groups]`; the rest `[batch, out, in]`,
    with `positions` in fixed point. FP4's scales are too coarse to descend, and stay.
    """
    grouped = (tensor.unflatten(-1, (scales.shape[-1], -1)) for tensor in (positions, weights, gradients))
    # One matrix at a time stays in the cache.
    for stored, weight, gradient, scale, limit in zip(*grouped, scales.unsqueeze(-1), half.tolist(), strict=True):
        per_code, ticks = FIXED_POINT_HALF / limit, stored.float()
        if is_fp4:
            step = fp4.spacing(ticks / per_code).mul_(rounding_rate * per_code).round_()
            stored.copy_(ticks.addcmul_(gradient.sign(), step, value=-1))
            torch.mul(fp4.nearest(ticks.div_(per_code)), scale, out=weight)
            continue
        grad_scale = (ticks / per_code).round_().clamp_(-limit, limit - 1).mul_(gradient).sum(-1, keepdim=True)
        stored.copy_(ticks.addcmul_(gradient.sign(), scale.sign(), value=-round(rounding_rate * per_code)))
        scale.sub_(scale.abs() * grad_scale.sign() * (scale_rate / limit))
        torch.mul(ticks.div_(per_code).round_().clamp_(-limit, limit - 1), storable(scale), out=weight)
