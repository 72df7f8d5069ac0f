"""m3q's back end for trellis experts: all bit widths in one launch, with the activation fused in. See `trellis.cu`."""

from functools import partial

import torch

from m3q.formats.trellis.code import CODEBOOKS, ESCAPE
from m3q.formats.trellis.weight import HADAMARD_SIZE
from m3q.kernels.blocks import MOST_SLOTS_FOR_SHORT, MOST_UNSORTED_TOKENS, SHORT_TILES, short_tasks, staged_bytes
from m3q.kernels.nvrtc import HOPPER, Argument, library
from m3q.kernels.packed import TrellisMatrices
from m3q.kernels.routing import Tasks, empty_tasks, group_slots, routing_arguments, sum_slots
from m3q.kernels.tiles import UNIT_ROWS, tiled_rings
from m3q.models.activation import Activation

# Chosen on an H200. `*_BLOCKS` are to fit on one processor, which bounds the registers; a tile is eight slots.
BLOCK_SIZES = {
    "FEW_WARPS": 4,
    "FEW_BLOCKS": 6,
    "FUSED_WARPS": 12,
    "FUSED_BLOCKS": 2,
    "MANY_WARPS": 12,
    "MANY_BLOCKS": 1,
    "MANY_TILES": 10,
    "MANY_AHEAD": 2,
    "FEWEST_TILES": 2,
    "ROTATED_AT_ONCE": 2,
}
_HOPPER_STAGES, _PORTABLE_STAGES = 8, 4
_FEW_SLOTS = 4
_WANTED_WARPS_PER_SM = 64
_MOST_SLOTS_FOR_FEW = 5  # for each expert, on average
_INPUTS_PER_THREAD, _MOST_THREADS = 16, 1024
_FUSED_SPLIT, _MOST_FUSED_COLUMNS = 4, _INPUTS_PER_THREAD * 32 * BLOCK_SIZES["FUSED_WARPS"]
_TABLE_UNIT_WORDS = 64
portable = False  # tests set this, to run on Hopper what other cards do


def obstacle(matrices: TrellisMatrices) -> str | None:
    widest = _INPUTS_PER_THREAD * _MOST_THREADS
    if matrices.rows % UNIT_ROWS or matrices.columns % HADAMARD_SIZE or matrices.columns > widest:
        return f"it needs multiples of {UNIT_ROWS} × {HADAMARD_SIZE}, and at most {widest:,} columns"
    return None


def defines(codebook: str, is_hopper: bool) -> dict[str, int]:
    codes = CODEBOOKS[codebook]
    return {
        **{f"WINDOW_{code.step_bits}": code.window_bits for code in codes},
        **{f"MULTIPLIER_{code.step_bits}": code.multiplier for code in codes},
        "STEP_SIZES": sum(1 << code.step_bits for code in (*codes, ESCAPE)),
        "HOPPER": is_hopper,
        "HAS_FEW": 1,
        "STAGES": _HOPPER_STAGES if is_hopper else _PORTABLE_STAGES,
        **BLOCK_SIZES,
    }


class _Tiled:
    def __init__(self, matrices: TrellisMatrices, dtype: torch.dtype, is_gated: bool) -> None:
        """Repacks in place, one matrix at a time."""
        self.count, device = len(matrices.widths), matrices.words.device
        for number in range(self.count):
            rings = matrices.weight(number).rings
            rings.view(-1).copy_(tiled_rings(rings, is_gated).flatten())
        self._words, self._row_scales = matrices.words, matrices.row_scales
        # A power of two moves from the columns' scales to the rows', exactly, so that scaling an input cannot overflow.
        column_scales = matrices.column_scales.float()
        powers = torch.exp2(column_scales.abs().amax(1, keepdim=True).frexp().exponent.float())
        self._column_scales, self._dtype = (column_scales / powers).half(), dtype
        self._row_scales.mul_(powers)
        starts = (start // _TABLE_UNIT_WORDS for start in matrices.starts)
        entries = [(start, code.step_bits) for start, code in zip(starts, matrices.codes, strict=False)]
        self._table = torch.tensor(entries, dtype=torch.int32, device=device)
        self._units, self._steps = matrices.rows // UNIT_ROWS, matrices.columns // HADAMARD_SIZE
        self._defines = defines(matrices.codebook, torch.cuda.get_device_capability(device) == HOPPER and not portable)
        self._processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._library = partial(library, "trellis.cu", device, dtype)
        for given in (self._defines, short_tasks(self._defines)):  # now, so that no request waits for the compiler
            self._library(**given)

    def _launch(self, name: str, grid: tuple[int, int], threads: int, *arguments: Argument) -> None:
        """For the kernels that take few tokens."""
        self._library(**self._defines).launch(name, grid, threads, *arguments, overlaps=True)

    def _rotation(
        self, inputs: torch.Tensor, slots: int, tasks: Tasks, rotated: torch.Tensor, factors: torch.Tensor
    ) -> tuple[Argument, ...]:
        own = self._column_scales, self._table, self._steps
        return inputs, slots // len(inputs), *own, rotated, factors, slots, *tasks

    def _product(
        self, rotated: torch.Tensor, factors: torch.Tensor, slots: int, tasks: Tasks, activation: Activation | None
    ) -> tuple[torch.Tensor, tuple[Argument, ...]]:
        outputs = factors.new_empty(slots, self._units * UNIT_ROWS // (2 if activation else 1), dtype=self._dtype)
        return outputs, (
            *(self._words, self._row_scales, self._table, self._units, self._steps, rotated, factors, outputs),
            *(tasks.slots, tasks.matrices, slots, int(bool(activation)), *(activation or Activation()).numbers),
        )

    def rotate_and_multiply(
        self, inputs: torch.Tensor, ids: torch.Tensor, local_of: torch.Tensor, activation: Activation | None = None
    ) -> torch.Tensor:
        slots, warps, split = ids.numel(), self._defines["FUSED_WARPS"], _FUSED_SPLIT
        outputs = inputs.new_empty(slots, self._units * UNIT_ROWS // (2 if activation else 1))
        arguments = (
            *(self._words, self._row_scales, self._table, self._units, self._steps),
            *(inputs, slots // len(inputs), self._column_scales, outputs, *routing_arguments(ids, local_of)),
            *(int(bool(activation)), *(activation or Activation()).numbers, split),
        )
        self._launch("rotate_and_multiply", (-(-self._units * split // warps), slots), 32 * warps, *arguments)
        return outputs

    def multiply_few(
        self,
        inputs: torch.Tensor,
        ids: torch.Tensor,
        local_of: torch.Tensor,
        tasks: Tasks,
        activation: Activation | None = None,
    ) -> torch.Tensor:
        """Gate+up, which has the activation and comes first, also fills `tasks` in."""
        slots, count, fills_tasks = ids.numel(), len(tasks.matrices), activation is not None
        rotated = inputs.new_empty(slots, self._steps * HADAMARD_SIZE * 4, dtype=torch.int8)
        factors = inputs.new_empty(slots, 2, dtype=torch.float32)
        rotation = *self._rotation(inputs, slots, tasks, rotated, factors), *routing_arguments(ids, local_of), count
        threads = -(-max(self._steps * HADAMARD_SIZE // _INPUTS_PER_THREAD, self.count) // 32) * 32
        self._launch("rotate_few", (slots + fills_tasks, 1), threads, *rotation)

        outputs, arguments = self._product(rotated, factors, slots, tasks, activation)
        warps, split = self._defines["FEW_WARPS"], 1
        while split < warps and count * self._units * split < _WANTED_WARPS_PER_SM * self._processors:
            split *= 2
        self._launch("multiply_few", (-(-self._units * split // warps), count), 32 * warps, *arguments, split)
        return outputs

    def multiply_many(
        self, inputs: torch.Tensor, slots: int, tasks: Tasks, is_short: bool, activation: Activation | None = None
    ) -> torch.Tensor:
        given = short_tasks(self._defines) if is_short else self._defines
        count, places = len(tasks.matrices), len(tasks.slots)
        rotated = inputs.new_empty(places, self._steps * HADAMARD_SIZE, dtype=torch.float16)
        factors = inputs.new_empty(places, 2, dtype=torch.float32)
        rotation = self._rotation(inputs, slots, tasks, rotated, factors)
        self._library(**given).launch("rotate_many", (places // count // 8, count), 8 * 32, *rotation)

        outputs, arguments = self._product(rotated, factors, slots, tasks, activation)
        grid, threads = (-(-self._units // given["MANY_WARPS"]), count), 32 * given["MANY_WARPS"]
        self._library(**given).launch("multiply_many", grid, threads, *arguments, shared=staged_bytes(given))
        return outputs


class Experts:
    def __init__(
        self,
        gate_up: TrellisMatrices,
        down: TrellisMatrices,
        local_of: torch.Tensor,
        activation: Activation,
        dtype: torch.dtype,
    ) -> None:
        self._gate_up, self._down = _Tiled(gate_up, dtype, is_gated=True), _Tiled(down, dtype, is_gated=False)
        self._local_of, self._activation = local_of, activation
        self._can_fuse = max(gate_up.columns, down.columns) <= _MOST_FUSED_COLUMNS

    def __call__(self, inputs: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        slots, local_of = ids.numel(), self._local_of
        if len(inputs) <= MOST_UNSORTED_TOKENS and self._can_fuse:
            intermediate = self._gate_up.rotate_and_multiply(inputs, ids, local_of, self._activation)
            rows = self._down.rotate_and_multiply(intermediate, ids, local_of)
        elif slots <= _MOST_SLOTS_FOR_FEW * len(local_of):
            tasks = empty_tasks(ids, self._down.count, _FEW_SLOTS)
            intermediate = self._gate_up.multiply_few(inputs, ids, local_of, tasks, self._activation)
            rows = self._down.multiply_few(intermediate, ids, local_of, tasks)
        else:
            is_short = slots <= MOST_SLOTS_FOR_SHORT * len(local_of)
            tiles = SHORT_TILES if is_short else BLOCK_SIZES["MANY_TILES"]
            tasks = group_slots(ids, local_of, self._down.count, 8 * tiles, inputs.dtype)
            intermediate = self._gate_up.multiply_many(inputs, slots, tasks, is_short, self._activation)
            rows = self._down.multiply_many(intermediate, slots, tasks, is_short)
        return sum_slots(rows, ids, weights, local_of)
