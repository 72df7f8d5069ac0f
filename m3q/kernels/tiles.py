"""The order in which the kernels read a matrix: loads are 16 bytes a lane, and need no shuffle to be used.

A unit is 32 rows, and a step 128 columns, in four slices. In `integer.cuh`, a lane has 4 rows × 8 columns of each slice
as 16 pairs, in the order of the registers of `mma.m16n8k16`.
A pair's two codes lie at the same place in the halves of a word.
"""

import torch

UNIT_ROWS, STEP_COLUMNS = 32, 128


def _by_lane(rows: torch.Tensor, is_gated: bool) -> torch.Tensor:
    """`[rows, n]` as `[unit, lane / 4, tile, half of the tile, n]`. If gated, one tile is gate and the other up."""
    if is_gated:
        return rows.unflatten(0, (2, -1, 8, 2)).movedim(0, 2)
    return rows.unflatten(0, (-1, 8, 2, 2))


def tiled_words(codes: torch.Tensor, bits: int, is_gated: bool) -> torch.Tensor:
    """From U8 `[rows, columns]`, to I32 `[unit, step, bits, lane, 4]`."""
    if bits == 8:
        codes = codes ^ 0x80
    # unit, lane / 4, tile, row half | step, slice, lane % 4, product, column half, member of the pair
    split = _by_lane(codes, is_gated).unflatten(-1, (-1, 4, 4, 2, 2, 2))
    pairs = split.permute(0, 4, 1, 6, 5, 7, 2, 8, 3, 9).reshape(-1, 16, 2).short()
    per_word = 16 // bits
    halves = torch.zeros(len(pairs), bits, 2, dtype=torch.int16, device=codes.device)
    for place in range(per_word):
        halves |= pairs[:, place : bits * per_word : per_word] << place * bits
    spare = 16 % bits  # top bits of each half. From word to word, they are a bit stream of the remaining pairs
    for bit in range(bits * spare):
        halves[:, bit // spare] |= (
            pairs[:, bits * per_word + bit // bits] >> bit % bits & 1
        ) << 16 - spare + bit % spare
    return halves.view(torch.int32).view(len(split), -1, 32, bits, 4).transpose(2, 3)


def tiled_scales(scales: torch.Tensor, is_gated: bool) -> torch.Tensor:
    """From `[rows, groups]`, to `[unit, group, lane / 4, 2, 2]`."""
    return _by_lane(scales, is_gated).movedim(-1, 1)


def tiled_rings(rings: torch.Tensor, is_gated: bool) -> torch.Tensor:
    """The order of `trellis.cu`, in which a lane has one ring in each step: `[unit, step, 32 × words]`.

    The lanes' words alternate four at a time, or two at the end of a half width. If gated, half the lanes are gate.
    """
    by_unit = rings.unflatten(0, (2, -1, 4)).transpose(0, 1).flatten(1, 2) if is_gated else rings.unflatten(0, (-1, 8))
    by_lane = by_unit.unflatten(2, (-1, 4)).transpose(1, 2).flatten(2, 3)
    return torch.cat([vector.flatten(2) for vector in by_lane.split(4, dim=3)], dim=2)
