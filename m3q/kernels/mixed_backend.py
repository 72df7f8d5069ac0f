"""m3q's own back end: all widths in one launch, with the activation fused in. See `mixed.cu`."""

import torch

from m3q.configs.plan import GROUP_SIZES
from m3q.kernels.nvrtc import HOPPER, Argument, library
from m3q.kernels.packed import PackedMatrices
from m3q.kernels.routing import Tasks, group_slots, sum_slots
from m3q.kernels.tiles import STEP_COLUMNS, UNIT_ROWS, tiled_scales, tiled_words
from m3q.models.activation import Activation

# Chosen on an H200. `*_BLOCKS` are to fit on one processor, which bounds the registers; a tile is eight slots.
BLOCK_SIZES = {"FEW_WARPS": 4, "FEW_BLOCKS": 6, "MANY_WARPS": 12, "MANY_BLOCKS": 1, "MANY_TILES": 10}
_STAGES = 4
_FEW_SLOTS = 8
_WANTED_WARPS_PER_SM = 64
_MOST_SLOTS_FOR_FEW = 8
_VECTOR_WORDS = 32 * 4
portable = False  # tests set this, to run on Hopper what other cards do


def obstacle(matrices: PackedMatrices) -> str | None:
    if matrices.rows % UNIT_ROWS or matrices.columns % STEP_COLUMNS or matrices.group_size not in GROUP_SIZES:
        return f"it needs multiples of {UNIT_ROWS} × {STEP_COLUMNS}, and groups of 32, 64 or 128"
    return None


def defines(group_size: int, is_hopper: bool) -> dict[str, int]:
    return BLOCK_SIZES | {"GROUP": group_size, "HOPPER": is_hopper, "STAGES": _STAGES}


class _Tiled:
    def __init__(self, matrices: PackedMatrices, dtype: torch.dtype, is_gated: bool) -> None:
        """Repacks in place, one matrix at a time."""
        self.count, self._words, self._scales = len(matrices.widths), matrices.words, matrices.scales.view(dtype)
        for number, bits in enumerate(matrices.widths):
            words, scales = tiled_words(matrices.codes(number), bits, is_gated), matrices.scales[number]
            matrices.words_of(number).view(words.shape).copy_(words)
            self._scales[number].view(-1).copy_(tiled_scales(scales, is_gated).to(dtype, copy=True).flatten())
        entries = [
            (start // _VECTOR_WORDS, bits) for start, bits in zip(matrices.starts, matrices.widths, strict=False)
        ]
        self._table = torch.tensor(entries, dtype=torch.int32, device=self._words.device)
        self._units, self._steps = matrices.rows // UNIT_ROWS, matrices.columns // STEP_COLUMNS
        is_hopper = torch.cuda.get_device_capability(self._words.device) == HOPPER and not portable
        self._defines = defines(matrices.group_size, is_hopper)
        self._processors = torch.cuda.get_device_properties(self._words.device).multi_processor_count

    def multiply(
        self, inputs: torch.Tensor, slots: int, size: int, tasks: Tasks | None, activation: Activation | None = None
    ) -> torch.Tensor:
        kernels = library("mixed.cu", inputs.device, inputs.dtype, **self._defines)
        outputs = inputs.new_empty(slots, self._units * UNIT_ROWS // (2 if activation else 1))
        arguments: tuple[Argument, ...] = (
            *(self._words, self._scales, self._table, self._units, self._steps, inputs, outputs),
            *((tasks.slots, tasks.matrices) if tasks else (None, None)),
            *(slots, slots // len(inputs), int(bool(activation)), *(activation or Activation()).numbers),
        )
        count = len(tasks.matrices) if tasks else -(-slots // size)
        if size == _FEW_SLOTS:
            warps, split = BLOCK_SIZES["FEW_WARPS"], 1
            while split < warps and count * self._units * split < _WANTED_WARPS_PER_SM * self._processors:
                split *= 2
            kernels.launch("multiply_few", (-(-self._units * split // warps), count), 32 * warps, *arguments, split)
        else:
            warps = BLOCK_SIZES["MANY_WARPS"]
            staged = _STAGES * size * STEP_COLUMNS * inputs.itemsize
            kernels.launch("multiply_many", (-(-self._units // warps), count), 32 * warps, *arguments, shared=staged)
        return outputs


def _task_size(slots_per_matrix: float) -> int:
    return _FEW_SLOTS if slots_per_matrix <= _MOST_SLOTS_FOR_FEW else 8 * BLOCK_SIZES["MANY_TILES"]


class Linear:
    def __init__(self, matrix: PackedMatrices, dtype: torch.dtype) -> None:
        self._matrix = _Tiled(matrix, dtype, is_gated=False)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._matrix.multiply(inputs, len(inputs), _task_size(len(inputs)), None)


class Experts:
    def __init__(
        self,
        gate_up: PackedMatrices,
        down: PackedMatrices,
        local_of: torch.Tensor,
        activation: Activation,
        dtype: torch.dtype,
    ) -> None:
        self._gate_up, self._down = _Tiled(gate_up, dtype, is_gated=True), _Tiled(down, dtype, is_gated=False)
        self._local_of, self._activation = local_of, activation

    def __call__(self, inputs: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        slots, size = ids.numel(), _task_size(ids.numel() / len(self._local_of))
        tasks = group_slots(ids, self._local_of, self._down.count, size, inputs.dtype)
        intermediate = self._gate_up.multiply(inputs, slots, size, tasks, self._activation)
        return sum_slots(self._down.multiply(intermediate, slots, size, tasks), ids, weights, self._local_of)
