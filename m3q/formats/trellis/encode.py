"""Quantize matrices to the trellis: scale, rotate, then search inside two-sided block LDLQ.

To second order, an error `E` costs `trace(G E H Eᵀ)`, for the input Hessian `H` and the output Hessian `G`. With
block LDL factors `H = U D Uᵀ` and `G = V D' Vᵀ`, that is a weighted sum over the tiles of `Vᵀ E U`. Each of those is
one tile's own error plus errors from above it and to its left, so its target can cancel them (LDLQ, YAQA). Tiles on
one anti-diagonal do not depend on each other, and are searched together.
"""

import hashlib
from collections.abc import Sequence

import torch

from m3q.errors import InputError
from m3q.formats.quantizer import block_ldl
from m3q.formats.trellis.code import (
    DEFAULT_CODEBOOK,
    MOST_DOUBLINGS,
    RING_COLUMNS,
    RING_ROWS,
    RING_STEPS,
    RING_WEIGHTS,
    Code,
    cached_codewords,
    code_for,
    from_rings,
    into_rings,
    pack,
)
from m3q.formats.trellis.viterbi import Search, cpu_search
from m3q.formats.trellis.weight import (
    COLUMN_SCALE_DTYPE,
    HADAMARD_SIZE,
    ROW_SCALE_DTYPE,
    TrellisWeight,
    obstacle,
    rotate,
)

_TINY = 1e-30
_RINGS_ACROSS_BLOCK = HADAMARD_SIZE // RING_COLUMNS
_COLUMN_SCALE_RANGE = 2**-6, 2**8  # where E4M3 has all its precision
_LOUDEST_BLOCK = 1.25  # times its row's scale, in root mean square; a louder one would be clipped
_UNCOMPENSATED = 1 / _RINGS_ACROSS_BLOCK


def quantize(
    weights: Sequence[torch.Tensor],
    input_hessians: Sequence[torch.Tensor],
    output_hessians: Sequence[torch.Tensor],
    bit_widths: Sequence[float],
    *,
    codebook: str = DEFAULT_CODEBOOK,
    row_blocks: int = 16,
    search: Search = cpu_search,
) -> list[TrellisWeight]:
    """Quantize a batch of `[out, in]` matrices of one shape, each at its own bit width.

    Hessians are in the original basis, and damped. Each side has one for each matrix, one for all, or none; with
    none on either side, this is plain rounding. Errors are fed between at most `row_blocks` blocks of rows.
    """
    rows, columns = weights[0].shape
    if reason := obstacle(rows, columns):
        raise InputError(f"A matrix cannot be quantized: {reason}. Use the integer format.")
    codes = [code_for(codebook, bits) for _, bits in zip(weights, bit_widths, strict=True)]
    device, batch = weights[0].device, len(weights)
    counts = range(1, row_blocks + 1 if output_hessians else 2)
    height = rows // max(count for count in counts if not rows // RING_ROWS % count)

    values = torch.empty(rows // height, batch, height, columns, dtype=torch.float32, device=device)
    column_factors = values.new_empty(columns // HADAMARD_SIZE, batch, HADAMARD_SIZE, columns * bool(input_hessians))
    column_scales, orders = [], []
    for member, weight in enumerate(weights):
        hessian = input_hessians[member % len(input_hessians)] if input_hessians else None
        column_scales.append(_column_scales(weight.float(), hessian))
        scales, order = column_scales[-1].float(), torch.arange(columns // HADAMARD_SIZE, device=device)
        if hessian is not None:
            # The blocks that matter most go first, while there are most others left to make up for them.
            importance = (hessian.diagonal() * scales.square()).view(-1, HADAMARD_SIZE).sum(1)
            order = importance.argsort(descending=True, stable=True)
            factor = block_ldl(_rotated_hessian(hessian, scales, order), RING_COLUMNS)
            column_factors[:, member] = factor.T.unflatten(0, (-1, HADAMARD_SIZE)).flip(0)
        rotated = rotate(weight / (scales * HADAMARD_SIZE)).unflatten(1, (-1, HADAMARD_SIZE))
        values[:, member] = rotated[:, order].view(-1, height, columns)
        orders.append(order)
    row_factors = values.new_empty(len(values), batch, height, rows * bool(output_hessians))
    sensitivities = values.new_zeros(len(values), batch, height)
    for member, hessian in enumerate(output_hessians):
        sensitivities[:, member :: len(output_hessians)] = hessian.diagonal().view(-1, 1, height)
        factor = block_ldl(hessian.float(), height).T.unflatten(0, (-1, 1, height))
        row_factors[:, member :: len(output_hessians)] = factor

    windows, row_scales = _ldlq(values, column_factors, row_factors, sensitivities, codes, search)
    quantized = []
    for member, code in enumerate(codes):
        rings = pack(windows[:, member].flatten(0, 1), code)[:, orders[member].argsort()].flatten(1, 2)
        stored_scales = row_scales[:, member].flatten().to(ROW_SCALE_DTYPE)
        quantized.append(TrellisWeight(rings, stored_scales, column_scales[member], code))
    return quantized


def _signs(count: int, device: torch.device) -> torch.Tensor:
    """Random signs that are the same on every machine and in every release of torch."""
    octets = hashlib.shake_128(b"m3q trellis signs").digest(count)
    return (torch.frombuffer(bytearray(octets), dtype=torch.uint8).to(device) % 2).float() * 2 - 1


def _column_scales(weight: torch.Tensor, hessian: torch.Tensor | None) -> torch.Tensor:
    """Signed scales that even out the columns, and give more precision to those whose inputs are large."""
    energies = torch.nn.functional.normalize(weight, dim=1, eps=_TINY).square_().mean(0)
    energies = (energies / energies.mean().clamp_min(_TINY)).clamp_min(1e-4).view(-1, HADAMARD_SIZE)
    shares = torch.ones_like(energies)
    if hessian is not None:
        # Feedback turns the arithmetic mean of a block's losses into their geometric mean, but for a part that
        # stays, since there is no feedback inside a ring. These shares of the block's energy minimise the sum.
        losses = energies * hessian.diagonal().view(-1, HADAMARD_SIZE)
        losses /= losses.log().mean(1, keepdim=True).exp()
        half = (1 - _UNCOMPENSATED) / 2
        shares = half + (half**2 + _UNCOMPENSATED * losses).sqrt()
    scales = (energies * shares.mean(1, keepdim=True) / shares).sqrt().flatten()
    scales = (scales * (_COLUMN_SCALE_RANGE[1] / scales.max())).clamp(*_COLUMN_SCALE_RANGE)
    return (scales * _signs(len(scales), scales.device)).to(COLUMN_SCALE_DTYPE)


def _rotated_hessian(hessian: torch.Tensor, scales: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """The Hessian of the scaled and rotated inputs, with its blocks in this order."""
    rotated = hessian.double()  # in TF32, a few very large channels would leave it indefinite
    for _ in range(2):
        rotated = rotate(rotated * scales).unflatten(1, (-1, HADAMARD_SIZE))[:, order].flatten(1).T
    return rotated.float()


def _row_variances(values: torch.Tensor) -> torch.Tensor:
    """What each row's scale must cover. An outlier is spread over its own block only, and may set it."""
    blocks = torch.linalg.vector_norm(values.unflatten(-1, (-1, HADAMARD_SIZE)), dim=-1).square() / HADAMARD_SIZE
    return torch.maximum(blocks.mean(-1), blocks.amax(-1) / _LOUDEST_BLOCK**2)


def _doublings(losses: torch.Tensor) -> torch.Tensor:
    """The weights of each ring's rows, as powers of two, from what an equal relative error would cost in each.

    The search then spends more of the ring's bits on the rows that matter, as a rotation of the outputs would.
    """
    losses = losses.unflatten(-1, (-1, RING_ROWS)).clamp_min(_TINY)
    halvings = (losses.amax(-1, keepdim=True) / losses).log2().round().nan_to_num().clamp(0, MOST_DOUBLINGS).int()
    return halvings.amax(-1, keepdim=True) - halvings


def _ldlq(
    values: torch.Tensor,
    column_factors: torch.Tensor,
    row_factors: torch.Tensor,
    sensitivities: torch.Tensor,
    codes: Sequence[Code],
    search: Search,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Round `values` with feedback, and leave the errors in their place. A tile is a row block by a Hadamard block.

    values          [row blocks, batch, height, in]
    column_factors  [column blocks from the last, batch, 128, in or 0]: (U - I)ᵀ
    row_factors     [row blocks, batch, height, out or 0]: (V - I)ᵀ
    sensitivities   [row blocks, batch, height]: the diagonal of G, or zeros
    In these layouts, the tiles of an anti-diagonal are a slice of each tensor. It returns the windows,
    `[row blocks, batch, height / 4, column blocks, 4, 64]`, and the scales, `[row blocks, batch, height, 1]`.
    """
    row_blocks, batch, height, _ = values.shape
    column_blocks, device = len(column_factors), values.device
    feeds_columns, feeds_rows = column_factors.numel() > 0, row_blocks > 1
    tables = [cached_codewords(code, device) for code in codes]
    codewords = torch.cat(tables)
    table_starts = torch.tensor([0, *map(len, tables[:-1])], device=device).cumsum(0).view(-1, 1, 1)
    deviations = values.new_tensor([code.deviation for code in codes]).view(-1, 1)

    variances, scales = _row_variances(values), values.new_empty(row_blocks, batch, height, 1)
    doublings = _doublings(sensitivities * variances)
    ring_grid = row_blocks, batch, height // RING_ROWS, column_blocks, _RINGS_ACROSS_BLOCK
    windows = torch.empty(*ring_grid, RING_STEPS, dtype=torch.int16, device=device)
    # E U, with its column blocks from the last.
    spread = values.new_zeros(column_blocks, batch, row_blocks * feeds_rows, height, HADAMARD_SIZE)
    if feeds_columns:
        # Feedback inside a tile is applied as the tile is rounded, so take it out of the factors.
        corners = column_factors.unflatten(-1, (-1, HADAMARD_SIZE))
        own_block = torch.arange(column_blocks, device=device)
        inner_factors = corners[own_block, :, :, own_block.flip(0)]
        corners[own_block, :, :, own_block.flip(0)] = 0
    every_row_block = torch.arange(row_blocks, device=device)

    for diagonal in range(row_blocks + column_blocks - 1):
        first, last = max(diagonal - column_blocks + 1, 0), min(diagonal, row_blocks - 1)
        here = slice(first, last + 1)
        mirrored = slice(column_blocks - 1 - diagonal + first, column_blocks - diagonal + last)
        down, across = every_row_block[here], diagonal - every_row_block[here]
        tiles = values.unflatten(-1, (-1, HADAMARD_SIZE))[down, :, :, across]  # [tiles, batch, height, 128]

        from_left, from_above = torch.zeros_like(tiles), torch.zeros_like(tiles)
        if feeds_columns:
            inner, done = inner_factors[mirrored], (diagonal - first) * HADAMARD_SIZE
            from_left = values[here, ..., :done] @ column_factors[mirrored, ..., :done].mT
        if feeds_rows:
            from_above = row_factors[here, ..., : last * height] @ spread[mirrored, :, :last].flatten(2, 3)
        if last == diagonal:
            # A row block begins. Its first tile shows how much the rows above will add to each of its rows.
            variance = variances[last] + from_above[-1].square().mean(-1)
            scales[last, ..., 0] = (variance.sqrt() / deviations).to(ROW_SCALE_DTYPE)

        targets, inverse_scales = tiles + from_left + from_above, 1 / scales[here].clamp_min(_TINY)
        found = []
        for start in range(0, HADAMARD_SIZE, RING_COLUMNS):
            strip = slice(start, start + RING_COLUMNS)
            wanted = targets[..., strip]
            if feeds_columns and start:
                wanted = wanted + tiles[..., :start] @ inner[..., strip, :start].mT
            found.append(search(into_rings(wanted * inverse_scales).squeeze(-2), doublings[here], codes))
            rounded = from_rings(codewords[found[-1] + table_starts].view(*found[-1].shape[:-1], 1, RING_WEIGHTS))
            tiles[..., strip].addcmul_(rounded, scales[here], value=-1)

        values.unflatten(-1, (-1, HADAMARD_SIZE))[down, :, :, across] = tiles
        windows[down, :, :, across] = torch.stack(found, dim=-2).to(torch.int16)
        if feeds_rows:
            own = tiles + tiles @ inner.mT if feeds_columns else tiles
            spread[column_blocks - 1 - across, :, down] = own + from_left
    return windows, scales
