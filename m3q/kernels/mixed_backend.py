"""m3q's back end for integer experts: all widths in one launch, with the activation fused in. See `mixed.cu`."""

from functools import partial

import torch

from m3q.configs.plan import BIT_WIDTHS, GROUP_SIZES
from m3q.kernels.blocks import MOST_SLOTS_FOR_SHORT, MOST_UNSORTED_TOKENS, SHORT_TILES, short_tasks, staged_bytes
from m3q.kernels.nvrtc import HOPPER, Argument, library
from m3q.kernels.packed import PackedMatrices
from m3q.kernels.routing import Tasks, group_slots, routing_arguments, sum_slots
from m3q.kernels.tiles import STEP_COLUMNS, UNIT_ROWS, tiled_scales, tiled_words
from m3q.models.activation import Activation

# Chosen on an H200. `*_BLOCKS` are to fit on one processor, which bounds the registers; a tile is eight slots.
BLOCK_SIZES = {"FEW_WARPS": 4, "FEW_BLOCKS": 6, "MANY_WARPS": 12, "MANY_BLOCKS": 1, "MANY_TILES": 10}
_STAGES = 4
_FEW_SLOTS = 8
_WANTED_WARPS_PER_SM = 64
_MOST_SLOTS_FOR_FEW = 8  # for each expert, on average
_VECTOR_WORDS = 32 * 4
portable = False  # tests set this, to run on Hopper what other cards do


def obstacle(matrices: PackedMatrices) -> str | None:
    if matrices.rows % UNIT_ROWS or matrices.columns % STEP_COLUMNS or matrices.group_size not in GROUP_SIZES:
        return f"it needs multiples of {UNIT_ROWS} × {STEP_COLUMNS}, and groups of 32, 64 or 128"
    return None if set(matrices.widths) <= set(BIT_WIDTHS) else "it needs 2, 3, 4 or 8 bits"


def defines(group_size: int, is_hopper: bool) -> dict[str, int]:
    return BLOCK_SIZES | {"GROUP": group_size, "HOPPER": is_hopper, "STAGES": _STAGES, "HAS_FEW": 1}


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
        self._library = partial(library, "mixed.cu", self._words.device, dtype)
        for given in (self._defines, short_tasks(self._defines)):  # now, so that no request waits for the compiler
            self._library(**given)

    def _product(
        self, inputs: torch.Tensor, slots: int, tasks: Tasks | None, activation: Activation | None
    ) -> tuple[torch.Tensor, tuple[Argument, ...]]:
        outputs = inputs.new_empty(slots, self._units * UNIT_ROWS // (2 if activation else 1))
        return outputs, (
            *(self._words, self._scales, self._table, self._units, self._steps, inputs, outputs),
            *((tasks.slots, tasks.matrices) if tasks else (None, None)),
            *(slots, slots // len(inputs), int(bool(activation)), *(activation or Activation()).numbers),
        )

    def multiply_few(
        self,
        inputs: torch.Tensor,
        ids: torch.Tensor,
        local_of: torch.Tensor,
        tasks: Tasks | None,
        activation: Activation | None = None,
    ) -> torch.Tensor:
        """With no `tasks`, each slot is one."""
        outputs, arguments = self._product(inputs, ids.numel(), tasks, activation)
        count, warps, split = len(tasks.matrices) if tasks else ids.numel(), self._defines["FEW_WARPS"], 1
        while split < warps and count * self._units * split < _WANTED_WARPS_PER_SM * self._processors:
            split *= 2
        grid, arguments = (
            (-(-self._units * split // warps), count),
            (*arguments, split, *routing_arguments(ids, local_of)),
        )
        self._library(**self._defines).launch("multiply_few", grid, 32 * warps, *arguments, overlaps=True)
        return outputs

    def multiply_many(
        self, inputs: torch.Tensor, slots: int, tasks: Tasks, is_short: bool, activation: Activation | None = None
    ) -> torch.Tensor:
        given = short_tasks(self._defines) if is_short else self._defines
        outputs, arguments = self._product(inputs, slots, tasks, activation)
        grid, threads = (-(-self._units // given["MANY_WARPS"]), len(tasks.matrices)), 32 * given["MANY_WARPS"]
        self._library(**given).launch("multiply_many", grid, threads, *arguments, shared=staged_bytes(given))
        return outputs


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
        slots, local_of, count = ids.numel(), self._local_of, self._down.count
        if slots <= _MOST_SLOTS_FOR_FEW * len(local_of):
            is_sorted = len(inputs) > MOST_UNSORTED_TOKENS
            tasks = group_slots(ids, local_of, count, _FEW_SLOTS, inputs.dtype) if is_sorted else None
            intermediate = self._gate_up.multiply_few(inputs, ids, local_of, tasks, self._activation)
            rows = self._down.multiply_few(intermediate, ids, local_of, tasks)
        else:
            is_short = slots <= MOST_SLOTS_FOR_SHORT * len(local_of)
            tiles = SHORT_TILES if is_short else BLOCK_SIZES["MANY_TILES"]
            tasks = group_slots(ids, local_of, count, 8 * tiles, inputs.dtype)
            intermediate = self._gate_up.multiply_many(inputs, slots, tasks, is_short, self._activation)
            rows = self._down.multiply_many(intermediate, slots, tasks, is_short)
        return sum_slots(rows, ids, weights, local_of)
