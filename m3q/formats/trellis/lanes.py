"""The vector operations of the CPU's Viterbi search, on arrays of U32 `[rows, lanes]`. Each lane has its own ring.

They are written in LLVM's vectors, which any CPU's instructions can carry out. numba's own vectoriser left them scalar.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16
CHOICE_BITS = 8  # a cost stands above the choice of window that gave it, so that one minimum finds both
CHOICE_MASK = 2**CHOICE_BITS - 1
# A step adds under 1.75e9. From these costs it neither overflows, nor makes a reachable state look unreachable.
_DEAREST, UNREACHABLE = 44 << 24, 150 << 24
_UNROLLED = 8  # the fewest windows that lead to a state
_COSTS, _PAIRS = ir.VectorType(ir.IntType(32), LANES), ir.VectorType(ir.IntType(16), 2 * LANES)


class _Lanes:
    """An LLVM builder's instructions, for rows."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def load(self, array: Any, row: Any) -> Any:
        return self.builder.load(self._address(array, row), align=4, typ=_COSTS)

    def store(self, array: Any, row: Any, value: Any) -> None:
        self.builder.store(value, self._address(array, row), align=4)

    def repeated(self, number: Any) -> Any:
        first = self.builder.insert_element(_COSTS(None), number, number.type(0))
        return self.builder.shuffle_vector(first, first, _COSTS(None))

    def squared_distance(self, left: Any, right: Any) -> Any:
        """Between pairs of I16. On x86 it is a subtraction and one `pmaddwd`."""
        builder = self.builder
        gaps = builder.sub(builder.bitcast(left, _PAIRS), builder.bitcast(right, _PAIRS))
        wide = builder.sext(gaps, ir.VectorType(ir.IntType(32), 2 * LANES))
        squares = builder.mul(wide, wide)
        x, y = (builder.shuffle_vector(squares, squares, _COSTS([*range(n, 2 * LANES, 2)])) for n in (0, 1))
        return builder.add(x, y)

    def lesser(self, left: Any, right: Any) -> Any:
        return self.builder.select(self.builder.icmp_unsigned("<", left, right), left, right)

    def least(self, count: Any, cost: Callable[[Any], Any]) -> Any:
        """The least `cost(n)` for `n` below `count`, which is a multiple of `_UNROLLED`."""
        builder, index = self.builder, count.type
        least = cgutils.alloca_once_value(builder, _COSTS([-1] * LANES))
        with cgutils.for_range_slice(builder, index(0), count, index(_UNROLLED)) as (start, _):
            for offset in range(_UNROLLED):
                builder.store(self.lesser(cost(builder.add(start, index(offset))), builder.load(least)), least)
        return builder.load(least)

    def without_choice(self, costs: Any) -> Any:
        return self.builder.and_(costs, _COSTS([~CHOICE_MASK] * LANES))

    def _address(self, array: Any, row: Any) -> Any:
        return self.builder.gep(self.builder.bitcast(array, _COSTS.as_pointer()), [row], source_etype=_COSTS)


def _inlined(write: Callable[..., None], *types: Any) -> tuple[Any, Callable[..., None]]:
    """An intrinsic's signature and generator. `write` gets a `_Lanes`, and each array as a pointer to its data."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = (
            context.make_array(kind)(context, builder, value).data if isinstance(kind, numba.types.Array) else value
            for kind, value in zip(signature.args, arguments, strict=True)
        )
        write(_Lanes(builder), *values)

    return numba.void(*types), generate


@intrinsic
def least_row(_: Any, target: Any, row: Any, costs: Any, count: Any) -> Any:
    """Set `target[row]` to the least of the first `count` costs."""

    def write(lanes: _Lanes, target: Any, row: Any, costs: Any, count: Any) -> None:
        lanes.store(target, row, lanes.without_choice(lanes.least(count, lambda n: lanes.load(costs, n))))

    return _inlined(write, target, row, costs, count)


@intrinsic
def tag(_: Any, origins: Any, choice: Any, costs: Any, state: Any, floor: Any) -> Any:
    """Set `origins[choice]` to `costs[state] - origins[floor]`, capped, with `choice` below it."""

    def write(lanes: _Lanes, origins: Any, choice: Any, costs: Any, state: Any, floor: Any) -> None:
        builder, own = lanes.builder, lanes.without_choice(lanes.load(costs, state))
        dearest, unreachable = _COSTS([_DEAREST] * LANES), _COSTS([UNREACHABLE] * LANES)
        cost = lanes.lesser(builder.sub(own, lanes.load(origins, floor)), dearest)
        cost = builder.select(builder.icmp_unsigned("<", own, unreachable), cost, unreachable)
        lanes.store(origins, choice, builder.or_(cost, lanes.repeated(builder.trunc(choice, _COSTS.element))))

    return _inlined(write, origins, choice, costs, state, floor)


@intrinsic
def relax(_: Any, costs: Any, state: Any, origins: Any, codewords: Any, first: Any, count: Any, targets: Any) -> Any:
    """Set `costs[state]` to the least `origins[n] + (|codewords[first + n] - targets[0]|² << targets[1])`."""

    def write(
        lanes: _Lanes, costs: Any, state: Any, origins: Any, codewords: Any, first: Any, count: Any, targets: Any
    ) -> None:
        builder, (point, shifts) = lanes.builder, (lanes.load(targets, count.type(row)) for row in (0, 1))

        def cost(n: Any) -> Any:
            codeword = lanes.repeated(builder.load(builder.gep(codewords, [builder.add(first, n)])))
            return builder.add(lanes.load(origins, n), builder.shl(lanes.squared_distance(codeword, point), shifts))

        lanes.store(costs, state, lanes.least(count, cost))

    return _inlined(write, costs, state, origins, codewords, first, count, targets)
