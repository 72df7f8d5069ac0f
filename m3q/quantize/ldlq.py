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
    (rows, columns), batch, group_size = weights[0].shape, len(weights), quantizer.group_size
    importance = torch.stack([hessian.diagonal() for hessian in hessians])
    # The columns that matter most go first, while there are most others left to make up for them (act-order).
    order = importance.argsort(dim=1, descending=True, stable=True)
    unsorted = order.argsort(dim=1)
    values = importance.new_empty(batch, columns, rows)  # in that order, and a column is contiguous
    column_factor = values.new_empty(batch, columns, columns)
    for member, (weight, hessian, own) in enumerate(zip(weights, hessians, order, strict=True)):
        values[member] = weight.T.contiguous().index_select(0, own)
        column_factor[member] = block_ldl(hessian.index_select(0, own).gather(1, own.expand(columns, -1)), 1)
    height = rows // tuning.row_blocks if output_hessians else rows
    row_factor = torch.stack([block_ldl(h, height) for h in output_hessians]) if output_hessians else values

    positions, all_scales = values.new_empty(batch, rows, columns), []
    for start in range(0, rows, height):
        block = slice(start, start + height)
        # Errors take the place of the values before `start`.
        pull = values[..., :start] @ row_factor[:, :start, block].expand(batch, -1, -1) if start else 0
        wanted = values[..., block] + pull
        groups = _pick(wanted, unsorted).unflatten(1, (-1, group_size))
        scales = quantizer.scales(groups, importance.unflatten(1, (-1, group_size)), tuning.scale_candidates)
        column_scales = _pick(scales, order // group_size)
        targets, misses = _round_columns(wanted, column_scales, column_factor, quantizer)
        positions[:, block] = _pick(targets.div_(column_scales), unsorted).mT
        values[..., block] = misses.sub_(pull)  # measured from the weights, not from what was wanted
        all_scales.append(scales)
    return Rounding(positions, torch.cat(all_scales, dim=2).mT.contiguous(), quantizer)


def _pick(batch: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Each member's own choice of rows. A CPU copies them whole, where indexing would go by element."""
    starts = torch.arange(len(batch), device=rows.device)[:, None] * batch.shape[1]
    return batch.flatten(0, 1).index_select(0, (rows + starts).flatten()).unflatten(0, rows.shape)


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
