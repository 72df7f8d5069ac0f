"""`--dense-bits auto`: the order in which dense matrices, the head and the embedding take bits from the experts.

At the optimum, a byte saves the same loss wherever it goes. So each step up in width has a price, what it saves for its
bytes, and the experts have a mean width at which their own next bit is worth just that. A step is taken if the budget
also gives the experts that mean. Both grow as the price falls, so the steps that are taken are the first so many.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from m3q.configs.measurement import DenseCosts
from m3q.configs.plan import EMBEDDING, EMBEDDING_BIT_WIDTHS, HEAD, INTEGER_BIT_WIDTHS, UNQUANTIZED, DenseKey
from m3q.formats.table import INT, PLAIN
from m3q.models.architecture import Architecture
from m3q.models.sizes import dense_key

# Every token of every text meets a dense matrix, and costs come from the calibration text alone. Experts also win more
# back in tuning, by drift correction and descent. So a dense cost counts double, which is half a bit, and has a floor.
_CAUTION = 2.0
_FLOOR = 4
_FLOORS = {HEAD: 6, EMBEDDING: 8}  # their rows for tokens that the text lacks cost nothing there
_CHOICES = {HEAD: (4, 5, 6, 8, UNQUANTIZED), EMBEDDING: EMBEDDING_BIT_WIDTHS}
# With no measurement: for each width above the floor, the experts' mean from which it is taken.
_TYPICAL = {5: 2.25, 6: 2.5, 8: 4.5}
_TYPICAL_FOR_TABLES = {8: 2.5, UNQUANTIZED: 6.0}

Widths = dict[DenseKey, int]
CostTable = Mapping[DenseKey, Mapping[int, float]]  # nats a token, by bit width


def cost_table(measured: Sequence[DenseCosts], architecture: Architecture) -> CostTable:
    """A tied head is the embedding, which then bears the costs of both uses."""
    table: dict[DenseKey, dict[int, float]] = {}
    for each in measured:
        role = EMBEDDING if each.role == HEAD and architecture.tied_head else each.role
        row = table.setdefault((role, each.layer), dict.fromkeys([*INTEGER_BIT_WIDTHS, UNQUANTIZED], 0.0))
        for bits, cost in zip(INTEGER_BIT_WIDTHS, each.costs, strict=True):
            row[bits] += cost
    return table


class Step(NamedTuple):
    key: DenseKey
    bits: int  # the width that it leads to
    expert_bits: float  # the mean from which it is worth its bytes; 0 up to the floor


@dataclass(frozen=True)
class Ladder:
    narrowest: Widths
    steps: Sequence[Step]  # the best first

    @classmethod
    def typical(cls, keys: Collection[DenseKey]) -> "Ladder":
        steps = [
            Step(key, bits, 0 if bits <= floor(key) else (_TYPICAL_FOR_TABLES if key[1] is None else _TYPICAL)[bits])
            for key in keys
            for bits in _choices(key)[1:]
        ]
        return cls._of(keys, sorted(steps, key=lambda step: step.bits))

    @classmethod
    def measured(
        cls,
        keys: Collection[DenseKey],
        costs: CostTable,
        architecture: Architecture,
        group_size: int,
        bits_at_prices: Callable[[np.ndarray], np.ndarray],
    ) -> "Ladder":
        """`bits_at_prices` is `allocate`'s, for this model's experts."""
        sizes = Counter[tuple[DenseKey, int]]()
        for role, shape in architecture.other_shapes.items():
            if (key := dense_key(role)) and key in keys:
                for bits in _choices(key):
                    sizes[key, bits] += (PLAIN if bits == UNQUANTIZED else INT.scheme(bits, group_size)).nbytes(shape)
        priced: list[tuple[float, DenseKey, int]] = []
        for key in keys:
            pairs = pairwise(_choices(key))
            rates = ((costs[key][low] - costs[key][high]) / (sizes[key, high] - sizes[key, low]) for low, high in pairs)
            # Noise in the costs must not reorder one matrix's steps.
            priced += [(rate, key, bits) for rate, bits in zip(accumulate(rates, min), _choices(key)[1:], strict=True)]
        priced.sort(key=lambda step: -step[0])
        means = bits_at_prices(np.array([rate for rate, _, _ in priced]) * _CAUTION * architecture.expert_weights / 8)
        found = zip(priced, means.tolist(), strict=True)
        return cls._of(keys, [Step(key, bits, mean * (bits > floor(key))) for (_, key, bits), mean in found])

    @classmethod
    def _of(cls, keys: Collection[DenseKey], steps: Sequence[Step]) -> "Ladder":
        return cls({key: _choices(key)[0] for key in keys}, sorted(steps, key=lambda step: step.expert_bits))

    def climb(
        self, fits: Callable[[Widths, float], bool], least: float, asked: float | None, *, keeps_floors: bool
    ) -> Widths:
        """Take steps for as long as they are worth it and fit. If nothing fits, it gives the floors.

        `fits` is also given the experts' mean width: `asked` if the user set it, and never less than `least`.
        """
        floors = sum(not step.expert_bits for step in self.steps)
        first, last = (floors, len(self.steps)) if keeps_floors or fits(self._after(floors), least) else (0, floors)
        if not fits(self._after(first), asked or least):
            return self._after(floors)

        def is_too_far(place: int) -> bool:
            wanted = self.steps[place].expert_bits
            return wanted > (asked or math.inf) + 1e-9 or not fits(self._after(place + 1), asked or max(wanted, least))

        return self._after(bisect_left(range(last), True, lo=first, key=is_too_far))

    def _after(self, count: int) -> Widths:
        return self.narrowest | {step.key: step.bits for step in self.steps[:count]}


def floor(key: DenseKey) -> int:
    """The fewest bits that the solver gives, unless `auto` is asked for by name and fits in no other way."""
    return _FLOORS.get(key[0], _FLOOR)


def _choices(key: DenseKey) -> Sequence[int]:
    return _CHOICES.get(key[0], INTEGER_BIT_WIDTHS)
