"""The Viterbi search for the ring nearest to 128 weights, on a CPU. `kernels/trellis_search.py` has it for a GPU.

A ring must end in the state in which it began. A first pass across the seam picks that state, and a second finds
the best path from it and back to it. Targets are rounded to integers, as the codewords are, so every cost is exact
in F32 and all implementations find the same rings. Ties go to the lowest window.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import cgutils
from numba.extending import intrinsic

from m3q.formats.trellis.code import LARGEST_TARGET, RING_STEPS, RING_WEIGHTS, SEAM_STEPS, Code, cached_codewords

# From F32 targets `[n, batch, rings, 128]` and a code for each member of the batch, to I32 windows `[..., 64]`.
Search = Callable[[torch.Tensor, Sequence[Code]], torch.Tensor]

_CPU = torch.device("cpu")
_LANES = 16  # rings that are searched side by side, in the lanes of one or two vectors
_UNREACHABLE = 1e30


def reference_search(targets: torch.Tensor, codes: Sequence[Code]) -> torch.Tensor:
    """The plain `Search` that the fast ones must match."""
    return _by_code(targets, codes, lambda rings, code: np.stack([_reference_ring(ring, code) for ring in rings]))


def cpu_search(targets: torch.Tensor, codes: Sequence[Code]) -> torch.Tensor:
    """A vectorised `Search`, on as many threads as torch has."""
    return _by_code(targets, codes, _compiled_rings)


def _by_code(
    targets: torch.Tensor, codes: Sequence[Code], search: Callable[[np.ndarray, Code], np.ndarray]
) -> torch.Tensor:
    windows = torch.empty(*targets.shape[:-1], RING_STEPS, dtype=torch.int32)
    for code in set(codes):
        members = [member for member, own in enumerate(codes) if own == code]
        rings = targets[:, members].cpu().nan_to_num().round().clamp(-LARGEST_TARGET, LARGEST_TARGET)
        if code.is_escape:
            windows[:, members] = rings.clamp(-128, 127).to(torch.int8).view(torch.int16).int() & 0xFFFF
        else:
            found = search(rings.reshape(-1, RING_WEIGHTS).numpy(), code)
            windows[:, members] = torch.from_numpy(found).int().view(*rings.shape[:-1], RING_STEPS)
    return windows.to(targets.device)


def _reference_ring(ring: np.ndarray, code: Code) -> np.ndarray:
    pairs, codewords = ring.reshape(-1, 2).astype(np.float64), cached_codewords(code, _CPU).numpy()
    # A window leads from the state in its low bits to the state in its high bits.
    origins = np.arange(len(codewords)) % code.states

    def best_path(pairs: np.ndarray, ends: int | None) -> list[int]:
        costs = np.zeros(code.states) if ends is None else np.where(np.arange(code.states) == ends, 0, np.inf)
        choices = []
        for first, second in pairs:
            errors = (codewords[:, 0] - first) ** 2 + (codewords[:, 1] - second) ** 2
            arriving = (costs[origins] + errors).reshape(code.states, -1)
            costs = arriving.min(axis=1)
            choices.append(arriving.argmin(axis=1))
        state, path = int(costs.argmin()) if ends is None else ends, []
        for choice in reversed(choices):
            path.append(state << code.step_bits | int(choice[state]))
            state = path[-1] % code.states
        return path[::-1]

    across_seam = best_path(np.concatenate([pairs[-SEAM_STEPS:], pairs[:SEAM_STEPS]]), None)
    return np.array(best_path(pairs, across_seam[SEAM_STEPS] % code.states))


@cache
def _terms(code: Code) -> np.ndarray:
    """`[windows, 3]`: a codeword's distance from (x, y), less x² + y², is the product of its row with (x, y, 1)."""
    codewords = cached_codewords(code, _CPU)
    return torch.cat([-2 * codewords, codewords.square().sum(1, keepdim=True)], dim=1).numpy()


def _compiled_rings(rings: np.ndarray, code: Code) -> np.ndarray:
    groups = np.pad(rings, ((0, -len(rings) % _LANES), (0, 0))).reshape(-1, _LANES, RING_WEIGHTS)
    shares = np.array_split(groups.transpose(0, 2, 1).copy(), min(torch.get_num_threads(), len(groups)))
    with ThreadPoolExecutor(len(shares)) as pool:
        found = list(pool.map(lambda share: _search_groups(share, _terms(code), code.step_bits), shares))
    return np.concatenate(found).reshape(-1, RING_STEPS)[: len(rings)]


_compiled = numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")


@_compiled
def _search_groups(groups: np.ndarray, terms: np.ndarray, step_bits: int) -> np.ndarray:
    """From `[groups, 128, lanes]` to windows `[groups, lanes, 64]`."""
    states = len(terms) >> step_bits
    costs = np.empty((RING_STEPS + 1, states, _LANES), np.float32)  # all are kept, so the way back needs no pointers
    windows, ends = np.empty((len(groups), _LANES, RING_STEPS), np.int32), np.empty(_LANES, np.int64)
    for group in range(len(groups)):
        targets = groups[group]
        costs[0] = 0
        for done in range(2 * SEAM_STEPS):
            _advance(costs[done], costs[done + 1], targets, (done - SEAM_STEPS) % RING_STEPS, terms, step_bits)
        for lane in range(_LANES):
            end = 0
            for state in range(states):
                if costs[2 * SEAM_STEPS, state, lane] < costs[2 * SEAM_STEPS, end, lane]:
                    end = state
            ends[lane] = end
        for step in range(SEAM_STEPS - 1, -1, -1):
            _step_back(costs[SEAM_STEPS + step], ends, windows[group], targets, step, terms, step_bits)

        costs[0] = _UNREACHABLE
        for lane in range(_LANES):
            costs[0, ends[lane], lane] = 0
        for step in range(RING_STEPS):
            _advance(costs[step], costs[step + 1], targets, step, terms, step_bits)
        for step in range(RING_STEPS - 1, -1, -1):
            _step_back(costs[step], ends, windows[group], targets, step, terms, step_bits)
    return windows


@_compiled
def _advance(
    before: np.ndarray, after: np.ndarray, targets: np.ndarray, step: int, terms: np.ndarray, step_bits: int
) -> None:
    """The least cost of reaching each state one step later, less the targets' squares, which all paths share."""
    states = len(before)
    count = min(1 << step_bits, states)  # with fewer states than that, a state has several windows from each origin
    stride = max(states >> step_bits, 1)
    after[:] = np.finfo(np.float32).max
    for low in range(stride):
        for state in range(low, states, stride):  # these have the same origins, which stay in the cache
            for window in range(state << step_bits, state + 1 << step_bits, count):
                _relax(after, state, before, window & states - 1, terms, window, count, targets, 2 * step)


@intrinsic
def _relax(
    _: Any, after: Any, state: Any, before: Any, origin: Any, terms: Any, window: Any, count: Any, targets: Any, x: Any
) -> Any:
    """Lower `after[state]` to the least cost of `count` windows from `window` on, whose origins begin at `origin`.

    The targets are rows `x` and `x + 1`. It is written in LLVM's vectors, which any CPU's instructions can carry out:
    numba's own vectoriser kept them in memory, and was slower.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        after, state, before, origin, terms, window, count, targets, x = (
            context.make_array(kind)(context, builder, value).data if isinstance(kind, numba.types.Array) else value
            for kind, value in zip(signature.args, arguments, strict=True)
        )
        vector, fast = ir.VectorType(ir.FloatType(), _LANES), ("fast",)

        def row(array: Any, index: Any) -> Any:
            return builder.gep(builder.bitcast(array, vector.as_pointer()), [index], source_etype=vector)

        def load(array: Any, index: Any) -> Any:
            return builder.load(row(array, index), align=4, typ=vector)

        def term(index: Any, column: int) -> Any:
            place = builder.add(builder.mul(index, index.type(3)), index.type(column))
            first = builder.insert_element(vector(None), builder.load(builder.gep(terms, [place])), index.type(0))
            return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), _LANES)(None))

        point = load(targets, x), load(targets, builder.add(x, x.type(1)))
        least = cgutils.alloca_once_value(builder, load(after, state))
        with cgutils.for_range(builder, count) as loop:
            own = builder.add(window, loop.index)
            cost = builder.fadd(load(before, builder.add(origin, loop.index)), term(own, 2), flags=fast)
            for column, coordinate in enumerate(point):
                cost = builder.fadd(cost, builder.fmul(term(own, column), coordinate, flags=fast), flags=fast)
            known = builder.load(least)
            builder.store(builder.select(builder.fcmp_ordered("<", cost, known), cost, known), least)
        builder.store(builder.load(least), row(after, state), align=4)

    return numba.void(after, state, before, origin, terms, window, count, targets, x), generate


@_compiled
def _step_back(
    before: np.ndarray,
    states: np.ndarray,
    windows: np.ndarray,
    targets: np.ndarray,
    step: int,
    terms: np.ndarray,
    step_bits: int,
) -> None:
    """Record the window by which each lane reached its state, and move the state to that window's origin."""
    for lane in range(_LANES):
        x, y, first = targets[2 * step, lane], targets[2 * step + 1, lane], states[lane] << step_bits
        least, chosen = np.finfo(np.float32).max, first
        for window in range(first, first + (1 << step_bits)):
            cost = before[window & len(before) - 1, lane] + terms[window, 2] + terms[window, 0] * x
            cost += terms[window, 1] * y
            if cost < least:
                least, chosen = cost, window
        windows[lane, step], states[lane] = chosen, chosen & len(before) - 1
