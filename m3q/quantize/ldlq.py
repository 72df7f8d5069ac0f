"""LDLQ: rounding with error feedback along both axes of a matrix.

To second order, an error `E` in a matrix costs `trace(G E H Eᵀ)`, for the input Hessian `H` and the output Hessian
`G`. Written as `H = U D Uᵀ` with `U` unit upper triangular, that is a sum of squares, each holding one new column and
those before it. So columns are rounded in turn, each toward a target that cancels what it can of the earlier errors
(GPTQ, and QuIP's LDLQ). `G` does the same for blocks of rows (YAQA).

The sweep here knows a format only by its `Quantizer`. One that rounds many weights together brings its own sweep.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch

from m3q.configs.recipe import Tuning
from m3q.formats.base import Scheme
from m3q.formats.quantizer import Quantized, Quantizer, block_ldl


@dataclass(frozen=True)
class Rounding:
    """A batch of rounded matrices, as real-valued positions that sign descent can still move."""

    positions: torch.Tensor  # F32 [batch, out, in], in units of the scale: each rounds to its code
    scales: torch.Tensor  # F32 [batch, out, groups], at values that the format holds
    quantizer: Quantizer

    def result(self, member: int) -> Quantized:
        return self.quantizer.result(member, self.positions[member], self.scales[member])


@dataclass(frozen=True)
class FinalRounding:
    """A batch of rounded matrices that sign descent cannot move."""

    matrices: Sequence[Quantized]

    def result(self, member: int) -> Quantized:
        return self.matrices[member]


def round_batch(
    weights: Sequence[torch.Tensor],
    hessians: Sequence[torch.Tensor],
    output_hessians: Sequence[torch.Tensor],
    schemes: Sequence[Scheme],
    tuning: Tuning,
    kernels: ModuleType,
) -> Rounding | FinalRounding:
    """Run LDLQ in the schemes' format: `ldlq` on its quantizer, or else its own sweep."""
    format = schemes[0].format
    if format.has_quantizer:
        return ldlq(weights, hessians, output_hessians, format.quantizer(schemes, weights, kernels), tuning)
    return FinalRounding(
        format.round_with_feedback(weights, hessians, output_hessians, schemes, tuning.row_blocks, kernels)
    )


def ldlq(
    weights: Sequence[torch.Tensor],
    hessians: Sequence[torch.Tensor],
    output_hessians: Sequence[torch.Tensor],
    quantizer: Quantizer,
    tuning: Tuning,
) -> Rounding:
    """Round `[out, in]` matrices of one shape. `output_hessians` has one for each, one for all, or none."""
    values = torch.stack([weight.T for weight in weights]).float()  # [batch, in, out]: a column is contiguous
    (batch, _, rows), group_size = values.shape, quantizer.group_size
    members = torch.arange(batch, device=values.device)[:, None]
    importance = torch.stack([hessian.diagonal() for hessian in hessians])
    # The columns that matter most go first, while there are most others left to make up for them (act-order).
    order = importance.argsort(dim=1, descending=True, stable=True)
    column_factor = torch.stack([block_ldl(h[o][:, o], 1) for h, o in zip(hessians, order, strict=True)])
    height = rows // tuning.row_blocks if output_hessians else rows
    row_factor = torch.stack([block_ldl(h, height) for h in output_hessians]) if output_hessians else values

    positions, errors, all_scales = torch.empty_like(values), torch.empty_like(values), []
    for start in range(0, rows, height):
        block = slice(start, start + height)
        pull = errors[..., :start] @ row_factor[:, :start, block].expand(batch, -1, -1) if start else 0
        wanted = values[..., block] + pull
        groups = wanted.unflatten(1, (-1, group_size))
        scales = quantizer.scales(groups, importance.unflatten(1, (-1, group_size)), tuning.scale_candidates)
        column_scales = scales[members, order // group_size]
        targets, misses = _round_columns(wanted[members, order], column_scales, column_factor, quantizer)
        positions[..., block][members, order] = targets / column_scales
        errors[..., block][members, order] = misses
        errors[..., block] -= pull  # measured from the weights, not from what was wanted
        all_scales.append(scales)
    return Rounding(positions.mT.contiguous(), torch.cat(all_scales, dim=2).mT.contiguous(), quantizer)


def _round_columns(
    values: torch.Tensor, scales: torch.Tensor, factor: torch.Tensor, quantizer: Quantizer
) -> tuple[torch.Tensor, torch.Tensor]:
    """The target at which each value was rounded, and its error. Most of the feedback is matrix products."""
    targets, errors = values.clone(), torch.empty_like(values)
    for start in range(0, values.shape[1], quantizer.sweep_columns):
        tile = slice(start, start + quantizer.sweep_columns)
        if start:
            targets[:, tile] += factor[:, :start, tile].mT @ errors[:, :start]
        quantizer.sweep(targets[:, tile], values[:, tile], scales[:, tile], factor[:, tile, tile], errors[:, tile])
    return targets, errors
