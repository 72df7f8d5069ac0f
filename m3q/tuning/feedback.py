"""Rounding with error feedback along both axes of a matrix.

To second order, an error `E` in a matrix costs `trace(G E H Eᵀ)`, where `H` is the second moment of its inputs
and `G` that of the loss gradient at its outputs. Written as `H = U D Uᵀ` with `U` unit upper triangular, that is
a sum of squares, each holding one new column and those before it. So columns are rounded in turn, each toward
a target that cancels what it can of the earlier errors (GPTQ, LDLQ). `G` does the same for blocks of rows (YAQA).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch

from m3q.configs.effort import Tuning
from m3q.configs.scheme import Scheme
from m3q.tuning.grids import Grid, Rounded, grid_for


@dataclass(frozen=True)
class Rounding:
    """A batch of matrices on their way to codes."""

    positions: torch.Tensor  # F32 [batch, out, in], in units of the scale: each rounds to its code
    scales: torch.Tensor  # F32 [batch, out, groups], at values that the format holds
    grid: Grid

    def result(self, member: int) -> Rounded:
        return self.grid.result(member, self.positions[member], self.scales[member])


def round_with_feedback(
    weights: Sequence[torch.Tensor],
    input_metrics: Sequence[torch.Tensor],
    output_metrics: Sequence[torch.Tensor],
    schemes: Sequence[Scheme],
    tuning: Tuning,
    kernels: ModuleType,
) -> Rounding:
    """`weights` are `[out, in]`, all of one shape. `output_metrics` has one for each, one for all, or none."""
    values = torch.stack([weight.T for weight in weights]).float()  # [batch, in, out]: a column is contiguous
    batch, _, rows = values.shape
    grid, members = grid_for(schemes, weights), torch.arange(batch, device=values.device)[:, None]
    importance = torch.stack([metric.diagonal() for metric in input_metrics])
    # The columns that matter most go first, while there are most others left to make up for them.
    order = importance.argsort(dim=1, descending=True, stable=True)
    column_coupling = torch.stack([_coupling(m[o][:, o], 1) for m, o in zip(input_metrics, order, strict=True)])
    height = rows // tuning.row_blocks if output_metrics else rows
    row_coupling = torch.stack([_coupling(m, height) for m in output_metrics]) if output_metrics else values

    positions, errors, all_scales = torch.empty_like(values), torch.empty_like(values), []
    for start in range(0, rows, height):
        block = slice(start, start + height)
        pull = errors[..., :start] @ row_coupling[:, :start, block].expand(batch, -1, -1) if start else 0
        wanted = values[..., block] + pull
        groups, emphasis = wanted.unflatten(1, (-1, grid.group_size)), importance.unflatten(1, (-1, grid.group_size))
        scales = grid.scales(groups, emphasis, tuning.scale_candidates, kernels)
        column_scales = scales[members, order // grid.group_size]
        targets, misses = _round_columns(wanted[members, order], column_scales, column_coupling, grid, kernels)
        positions[..., block][members, order] = targets / column_scales
        errors[..., block][members, order] = misses
        errors[..., block] -= pull  # measured from the weights, not from what was wanted
        all_scales.append(scales)
    return Rounding(positions.mT.contiguous(), torch.cat(all_scales, dim=2).mT.contiguous(), grid)


def _coupling(metric: torch.Tensor, block: int) -> torch.Tensor:
    """`U - I` of `metric = U D Uᵀ`, for `U` unit upper triangular and `D` diagonal, both in blocks of this size."""
    upper = torch.linalg.cholesky(metric.flip(0, 1)).flip(0, 1).contiguous()
    if block == 1:
        return (upper / upper.diagonal()).triu_(1)
    count = len(upper) // block
    corners = upper.view(count, block, count, block).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    identity = torch.eye(block, device=upper.device).expand_as(corners)
    inverses = torch.linalg.solve_triangular(corners, identity, upper=True)
    return (upper.view(-1, count, block).transpose(0, 1) @ inverses).transpose(0, 1).flatten(1).triu_(1)


def _round_columns(
    values: torch.Tensor,
    scales: torch.Tensor,
    coupling: torch.Tensor,
    grid: Grid,
    kernels: ModuleType,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The target at which each value was rounded, and its error. Most of the feedback is matrix products."""
    targets, errors = values.clone(), torch.empty_like(values)
    for start in range(0, values.shape[1], kernels.SWEEP_COLUMNS):
        tile = slice(start, start + kernels.SWEEP_COLUMNS)
        if start:
            targets[:, tile] += coupling[:, :start, tile].mT @ errors[:, :start]
        columns = targets[:, tile], values[:, tile], scales[:, tile]
        kernels.sweep(*columns, coupling[:, tile, tile], grid.half, errors[:, tile], grid.is_fp4)
    return targets, errors
