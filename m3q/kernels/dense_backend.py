"""m3q's back end for integer linears of any shape. The number of tokens chooses the kernel. See `dense.cu`."""

from functools import cache

import torch
from torch.nn.functional import pad

from m3q.configs.plan import GROUP_SIZES
from m3q.formats import bitstream
from m3q.kernels.blocks import staged_bytes
from m3q.kernels.nvrtc import HOPPER, library
from m3q.kernels.packed import PackedMatrices
from m3q.kernels.tiles import STEP_COLUMNS, UNIT_ROWS, tiled_scales, tiled_words

# Chosen on an H100. Each number of warps is to fit on one processor, which bounds the registers; a tile is 8 tokens.
BLOCK_SIZES = {"WARPS_FOR_8": 24, "WARPS_FOR_16": 16, "MANY_WARPS": 12, "MANY_TILES": 8, "STAGES": 4}
_MOST_TOKENS_FOR_FEW, _MOST_TOKENS_FOR_MANY = 16, 320
_PARTIAL_BYTES = 4 * (UNIT_ROWS + 4)  # of one warp's sums for one token
DECODED_BYTES = 128 << 20  # the most that is decoded at once, for more tokens than that
_REPACKED_WEIGHTS = 16 << 20  # at once
_BLOCK_COST_IN_STEPS = 3  # of starting a block of `multiply_many`, and storing its sums
_FEWEST_WARPS, _THREADS = 4, 256
portable = False  # tests set this, to run on Hopper what other cards do


def obstacle(matrix: PackedMatrices) -> str | None:
    return None if matrix.group_size in GROUP_SIZES else "it needs groups of 32, 64 or 128"


def defines(bits: int, group_size: int, is_hopper: bool) -> dict[str, int]:
    return BLOCK_SIZES | {"WIDTH": bits, "GROUP": group_size, "HOPPER": is_hopper}


def tiled(matrix: PackedMatrices, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the words and scales as `[unit, step, ...]`: in place, unless zeros must fill the last unit or step."""
    (bits,), group_size = matrix.widths, matrix.group_size
    units, steps = -(-matrix.rows // UNIT_ROWS), -(-matrix.columns // STEP_COLUMNS)
    words, scales = matrix.words_of(0), matrix.scales[0]
    if (units * UNIT_ROWS, steps * STEP_COLUMNS) != (matrix.rows, matrix.columns):
        rows, columns = -matrix.rows % UNIT_ROWS, -matrix.columns % STEP_COLUMNS
        words, scales = pad(words, (0, columns * bits // 32, 0, rows)), pad(scales, (0, columns // group_size, 0, rows))
    rows = max(_REPACKED_WEIGHTS // (UNIT_ROWS * matrix.columns), 1) * UNIT_ROWS
    for own_words, own_scales in zip(words.split(rows), scales.split(rows), strict=True):
        own_words.view(-1).copy_(tiled_words(bitstream.unpack(own_words, bits), bits, is_gated=False).flatten())
        own_scales.view(dtype).view(-1).copy_(tiled_scales(own_scales, is_gated=False).to(dtype, copy=True).flatten())
    return words.view(units, steps, -1), scales.view(dtype).view(units, steps, -1)


@cache
def _splits(blocks: int, steps: int, processors: int) -> int:
    """Into how many runs to cut the columns, so that `blocks` finish soonest, one at a time on each processor."""
    choices = range(1, max(min(2 * processors // blocks, steps), 1) + 1)
    costs = [-(-blocks * splits // processors) * (-(-steps // splits) + _BLOCK_COST_IN_STEPS) for splits in choices]
    return choices[costs.index(min(costs))]


class Linear:
    def __init__(self, matrix: PackedMatrices, dtype: torch.dtype) -> None:
        self._words, self._scales = tiled(matrix, dtype)
        self._rows, (self._units, self._steps, _), device = matrix.rows, self._words.shape, matrix.words.device
        is_hopper = torch.cuda.get_device_capability(device) == HOPPER and not portable
        self._defines = defines(matrix.widths[0], matrix.group_size, is_hopper)
        self._kernels = library("dense.cu", device, dtype, **self._defines)
        self._processors = torch.cuda.get_device_properties(device).multi_processor_count
        torch.cuda.synchronize(device)  # a kernel may read its weights before the last one has finished

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        if missing := -inputs.shape[1] % STEP_COLUMNS:
            inputs = pad(inputs, (0, missing))
        outputs = inputs.new_empty(len(inputs), self._units * UNIT_ROWS)
        if len(inputs) <= _MOST_TOKENS_FOR_FEW:
            self._multiply_few(inputs, outputs)
        elif len(inputs) <= _MOST_TOKENS_FOR_MANY:
            self._multiply_many(inputs, outputs)
        else:
            self._decode_and_multiply(inputs, outputs)
        return outputs[:, : self._rows].flatten().view(-1, self._rows)  # a copy only if rows were padded

    def _multiply_few(self, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
        size = 8 if len(inputs) <= 8 else 16
        # The blocks fill the processors once, or else later ones would crowd on those that came free first.
        warps = max(self._defines[f"WARPS_FOR_{size}"] // -(-self._units // self._processors), _FEWEST_WARPS)
        arguments = self._words, self._scales, self._units, self._steps, inputs, len(inputs), outputs
        shared = warps * size * _PARTIAL_BYTES
        self._kernels.launch(f"multiply_{size}", (self._units, 1), 32 * warps, *arguments, shared=shared, overlaps=True)

    def _multiply_many(self, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
        warps, shared = self._defines["MANY_WARPS"], staged_bytes(self._defines)
        batches, bands = -(-len(inputs) // (8 * self._defines["MANY_TILES"])), -(-self._units // warps)
        splits = _splits(batches * bands, self._steps, self._processors)
        partials = outputs.new_empty(splits, *outputs.shape) if splits > 1 else outputs
        arguments = self._words, self._scales, self._units, self._steps, inputs, len(inputs), partials, splits
        self._kernels.launch(
            "multiply_many", (batches, bands * splits), 32 * warps, *arguments, shared=shared, overlaps=True
        )
        if splits > 1:
            eights = outputs.numel() // 8
            grid = -(-eights // _THREADS), 1
            self._kernels.launch("add_up", grid, _THREADS, partials, splits, eights, outputs, overlaps=True)

    def _decode_and_multiply(self, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
        columns = inputs.shape[1]
        parts = -(-self._units // max(DECODED_BYTES // (UNIT_ROWS * columns * inputs.itemsize), 1))
        most = -(-self._units // parts)
        scratch = inputs.new_empty(most * UNIT_ROWS, columns)
        pieces = self._words.split(most), self._scales.split(most), outputs.split(most * UNIT_ROWS, dim=1)
        for words, scales, target in zip(*pieces, strict=True):
            grid = -(-32 * len(words) * self._steps // _THREADS), 1
            self._kernels.launch("decode", grid, _THREADS, words, scales, len(words), self._steps, scratch)
            torch.mm(inputs, scratch[: target.shape[1]].T, out=target)
