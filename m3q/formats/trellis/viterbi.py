"""The Viterbi search for the ring nearest to 128 weights, on a CPU. `kernels/trellis_search.py` has it for a GPU.

A ring must end in the state in which it began. A first pass across the seam picks that state, and a second finds
the best path from it and back to it. Targets are rounded to integers, as the codewords are, so every cost is exact
and all implementations find the same rings. Ties go to the lowest window.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numba
import numpy as np
import torch

from m3q.formats.trellis.code import (
    LARGEST_TARGET,
    RING_ROWS,
    RING_STEPS,
    RING_WEIGHTS,
    SEAM_STEPS,
    Code,
    cached_codewords,
)
from m3q.formats.trellis.lanes import CHOICE_BITS, CHOICE_MASK, LANES, UNREACHABLE, least_row, relax, tag

# From F32 targets `[n, batch, rings, 128]`, I32 doublings `[..., 4]` and a code for each member of the batch, to I32
# windows `[..., 64]`. The squared error in each of a ring's four rows counts `2^doublings` times.
Search = Callable[[torch.Tensor, torch.Tensor, Sequence[Code]], torch.Tensor]

_CPU = torch.device("cpu")


def reference_search(targets: torch.Tensor, doublings: torch.Tensor, codes: Sequence[Code]) -> torch.Tensor:
    """The plain `Search` that the fast ones must match."""

    def search(rings: np.ndarray, doublings: np.ndarray, code: Code) -> np.ndarray:
        return np.stack([_reference_ring(*each, code) for each in zip(rings, doublings, strict=True)])

    return _by_code(targets, doublings, codes, search)


def cpu_search(targets: torch.Tensor, doublings: torch.Tensor, codes: Sequence[Code]) -> torch.Tensor:
    """A vectorised `Search`, on as many threads as torch has."""
    return _by_code(targets, doublings, codes, _compiled_rings)


def _by_code(
    targets: torch.Tensor,
    doublings: torch.Tensor,
    codes: Sequence[Code],
    search: Callable[[np.ndarray, np.ndarray, Code], np.ndarray],
) -> torch.Tensor:
    windows = torch.empty(*targets.shape[:-1], RING_STEPS, dtype=torch.int32)
    for code in set(codes):
        members = [member for member, own in enumerate(codes) if own == code]
        rings = targets[:, members].cpu().nan_to_num().round().clamp(-LARGEST_TARGET, LARGEST_TARGET)
        if code.is_escape:
            windows[:, members] = rings.clamp(-128, 127).to(torch.int8).view(torch.int16).int() & 0xFFFF
        else:
            own = doublings[:, members].cpu().reshape(-1, RING_ROWS)
            found = search(rings.reshape(-1, RING_WEIGHTS).numpy(), own.numpy(), code)
            windows[:, members] = torch.from_numpy(found).int().view(*rings.shape[:-1], RING_STEPS)
    return windows.to(targets.device)


def _reference_ring(ring: np.ndarray, doublings: np.ndarray, code: Code) -> np.ndarray:
    pairs, codewords = ring.reshape(-1, 2).astype(np.float64), cached_codewords(code, _CPU).numpy()
    # A window leads from the state in its low bits to the state in its high bits.
    origins = np.arange(len(codewords)) % code.states

    def best_path(steps: range, ends: int | None) -> list[int]:
        costs = np.zeros(code.states) if ends is None else np.where(np.arange(code.states) == ends, 0, np.inf)
        choices = []
        for step in steps:
            errors = np.square(codewords - pairs[step]).sum(axis=1) * 2 ** doublings[step % RING_ROWS]
            arriving = (costs[origins] + errors).reshape(code.states, -1)
            costs = arriving.min(axis=1)
            choices.append(arriving.argmin(axis=1))
        state, path = int(costs.argmin()) if ends is None else ends, []
        for choice in reversed(choices):
            path.append(state << code.step_bits | int(choice[state]))
            state = path[-1] % code.states
        return path[::-1]

    across_seam = best_path(range(-SEAM_STEPS, SEAM_STEPS), None)
    return np.array(best_path(range(RING_STEPS), across_seam[SEAM_STEPS] % code.states))


def _packed_pairs(values: np.ndarray) -> np.ndarray:
    """From `[..., 2n]` to I32 `[..., n]`, each the two I16 coordinates of a pair."""
    return values.astype(np.int16).view(np.int32)


@cache
def _packed_codewords(code: Code) -> np.ndarray:
    return _packed_pairs(cached_codewords(code, _CPU).numpy().ravel())


def _compiled_rings(rings: np.ndarray, doublings: np.ndarray, code: Code) -> np.ndarray:
    shifts = np.tile(doublings + CHOICE_BITS, RING_STEPS // RING_ROWS).astype(np.int32)
    steps = np.pad(np.stack([_packed_pairs(rings), shifts], axis=-1), ((0, -len(rings) % LANES), (0, 0), (0, 0)))
    groups = steps.reshape(-1, LANES, RING_STEPS, 2).transpose(0, 2, 3, 1).copy()
    shares = np.array_split(groups, min(torch.get_num_threads(), len(groups)))
    with ThreadPoolExecutor(len(shares)) as pool:
        found = list(pool.map(lambda share: _search_groups(share, _packed_codewords(code), code.step_bits), shares))
    return np.concatenate(found).reshape(-1, RING_STEPS)[: len(rings)]


_compiled = numba.njit(cache=True, nogil=True, error_model="numpy")


@_compiled
def _search_groups(groups: np.ndarray, codewords: np.ndarray, step_bits: int) -> np.ndarray:
    """From each step's pairs and shifts, `[groups, 64, 2, lanes]`, to windows `[groups, lanes, 64]`."""
    costs, origins = _vectors((RING_STEPS + 1) * (len(codewords) >> step_bits)), _vectors((1 << step_bits) + 1)
    costs = costs.reshape(RING_STEPS + 1, -1, LANES)
    windows = np.empty((len(groups), LANES, RING_STEPS), np.int32)
    for group, targets in enumerate(groups):
        costs[0] = 0
        for done in range(2 * SEAM_STEPS):
            _advance(costs[done], costs[done + 1], origins, targets[done - SEAM_STEPS], codewords, step_bits)
        ends = np.empty(LANES, np.int64)
        for lane in range(LANES):
            best = (costs[2 * SEAM_STEPS, :, lane] | CHOICE_MASK).argmin()
            ends[lane] = _trace_back(costs[SEAM_STEPS:], lane, best, windows[group, lane, :SEAM_STEPS], step_bits)

        costs[0] = UNREACHABLE
        for lane in range(LANES):
            costs[0, ends[lane], lane] = 0
        for step in range(RING_STEPS):
            _advance(costs[step], costs[step + 1], origins, targets[step], codewords, step_bits)
        for lane in range(LANES):
            _trace_back(costs, lane, ends[lane], windows[group, lane], step_bits)
    return windows


@_compiled
def _vectors(count: int) -> np.ndarray:
    """U32 `[count, lanes]`, each row in a cache line of its own."""
    buffer = np.empty((count + 1) * LANES, np.uint32)
    start = -np.int64(buffer.ctypes.data) // buffer.itemsize % LANES
    return buffer[start : start + count * LANES].reshape(count, LANES)


@_compiled
def _advance(
    before: np.ndarray,
    after: np.ndarray,
    origins: np.ndarray,
    targets: np.ndarray,
    codewords: np.ndarray,
    step_bits: int,
) -> None:
    """The least cost of reaching each state one step later, less a constant that keeps the costs small."""
    states, count, stride = len(before), 1 << step_bits, max(len(before) >> step_bits, 1)
    least_row(origins, count, before, states)  # the spare row
    for low in range(stride):
        for choice in range(count):
            tag(origins, choice, before, (low << step_bits | choice) & states - 1, count)
        for state in range(low, states, stride):  # these have the same origins
            relax(after, state, origins, codewords, state << step_bits, count, targets)


@_compiled
def _trace_back(costs: np.ndarray, lane: int, state: int, windows: np.ndarray, step_bits: int) -> int:
    """Fill in the windows by which a lane reached `state` in as many steps, and return where it began."""
    for step in range(len(windows) - 1, -1, -1):
        windows[step] = state << step_bits | costs[step + 1, state, lane] & CHOICE_MASK
        state = windows[step] & costs.shape[1] - 1
    return state
