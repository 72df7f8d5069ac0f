"""Choose the bit widths with the least predicted loss within a budget: an exact multiple-choice knapsack."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from m3q.configs.budget import Mix
from m3q.configs.measurement import LayerCosts
from m3q.configs.plan import BIT_WIDTHS, LayerWidths
from m3q.errors import InputError

_PART_SIZES = np.array([2, 1])  # gate+up and down
# Other text routes differently, so an expert's own figure never counts for more than its layer's mean. One that
# few tokens reached is not unimportant, only unknown, and its figure counts for less still.
_MOST_TRUST = 0.5
_TOKENS_FOR_HALF_TRUST = 32
# One expert can cost twenty times the rest of its layer together, as in granite's last. It says nothing about them.
_ORDINARY_SHARE = 0.9
_GOLDEN_RATIO = (1 + 5**0.5) / 2

Pins = Mapping[tuple[int, str, int], float]  # bit widths by layer, part and expert
BitWidths = Sequence[float]  # those of a format, ascending


def solve(
    costs: Mapping[int, LayerCosts],
    bits: float,
    mix: Mix,
    pinned: Pins | None = None,
    bit_widths: BitWidths = BIT_WIDTHS,
    *,
    is_exact: bool = True,
) -> dict[int, LayerWidths]:
    """Choose the bit widths that are not pinned, for a mean of at most `bits`."""
    layers, options = sorted(costs), np.array(bit_widths)
    table = np.stack([_trusted(costs[layer]) for layer in layers])  # [layer, part, expert, bit width]
    # Where the costs tie, the wider choice wins, so that the budget is used.
    table += (table.mean() or 1) * 1e-12 / options
    if mix is Mix.EXPERT and bits >= options[:2].max():  # only evidence may condemn an expert to the fewest bits
        unreached = np.array([costs[layer].tokens for layer in layers]) == 0
        table[..., 0] += unreached[:, None] * table.sum()
    items = table.sum((1, 2), keepdims=True) if mix is Mix.LAYER else table
    fixed, sizes = _items(layers, table.shape[2], mix, pinned or {})
    choice = np.searchsorted(options, fixed)
    if (is_open := fixed == 0).any() and len(options) > 1:
        steps = math.lcm(*(Fraction(each).denominator for each in bit_widths))  # to a bit: sizes must be integers
        # 3.2 is not exact in binary.
        capacity = math.floor(steps * bits * sizes.sum() + 1e-6) - round(steps * (fixed * sizes).sum())
        choose = cheapest_choice if is_exact else priced_choice
        choice[is_open] = choose(items[is_open], np.outer(sizes[is_open], steps * options).astype(int), capacity)
    by_layer = np.broadcast_to(np.array(bit_widths, dtype=object)[choice], table.shape[:3]).tolist()  # ints stay ints
    return {layer: LayerWidths(*map(tuple, parts)) for layer, parts in zip(layers, by_layer, strict=True)}


def least_bits(layers: Sequence[int], experts: int, mix: Mix, pinned: Pins, bit_widths: BitWidths) -> float:
    """The lowest mean that the pins allow."""
    fixed, sizes = _items(layers, experts, mix, pinned)
    return float((np.maximum(fixed, bit_widths[0]) * sizes).sum()) / int(sizes.sum())


def layer_ranges(layers: Sequence[int], experts: int, mix: Mix, pinned: Pins, bit_widths: BitWidths) -> np.ndarray:
    """`[2, layer]`: the lowest and the highest mean that the pins leave to each layer."""
    fixed, sizes = _items(layers, experts, mix, pinned)
    ends = (np.where(fixed > 0, fixed, end) for end in (bit_widths[0], bit_widths[-1]))
    return np.array([np.average(each, axis=(1, 2), weights=sizes) for each in ends])


def bits_at_prices(
    costs: Mapping[int, LayerCosts], prices: np.ndarray, mix: Mix, pinned: Pins, bit_widths: BitWidths
) -> np.ndarray:
    """The experts' mean bit width if they take every bit that saves more than a price, for each price.

    A price is in nats a token for one bit of that mean.
    """
    layers = sorted(costs)
    table = np.stack([_trusted(costs[layer]) for layer in layers])
    items = table.sum((1, 2), keepdims=True) if mix is Mix.LAYER else table
    fixed, sizes = _items(layers, table.shape[2], mix, pinned)
    least = least_bits(layers, table.shape[2], mix, pinned, bit_widths)
    if not (is_open := fixed == 0).any() or len(bit_widths) == 1:
        return np.full(len(prices), least)
    rates, _, _, extra = _upgrades(items[is_open], np.outer(sizes[is_open], bit_widths))
    return least + np.append(0, np.cumsum(extra))[np.searchsorted(-rates * sizes.sum(), -prices)] / sizes.sum()


def predicted_loss(costs: Mapping[int, LayerCosts], chosen: Mapping[int, LayerWidths], bit_widths: BitWidths) -> float:
    """The KL of a choice in nats a token, before tuning wins any of it back."""
    places = {layer: np.searchsorted(bit_widths, np.array(parts))[..., None] for layer, parts in chosen.items()}
    return float(sum(np.take_along_axis(_trusted(costs[layer]), place, -1).sum() for layer, place in places.items()))


def _items(layers: Sequence[int], experts: int, mix: Mix, pinned: Pins) -> tuple[np.ndarray, np.ndarray]:
    """The knapsack's items, `[layer, part, expert]`: each one's bit width if it is pinned or else 0, and its size."""
    fixed, places = np.zeros((len(layers), 2, experts)), {layer: n for n, layer in enumerate(layers)}
    for (layer, part, expert), bits in pinned.items():
        fixed[places[layer], LayerWidths._fields.index(part), expert] = bits
    if mix is Mix.EXPERT:
        return fixed, np.broadcast_to(_PART_SIZES[:, None], fixed.shape)
    widest = fixed.max((1, 2), keepdims=True)
    if ((fixed > 0) & (fixed != widest)).any():
        raise InputError("The plan mixes widths inside a layer, against --mix layer. Drop the flag.")
    return widest, np.ones_like(widest, dtype=int)


def even_costs(layers: tuple[int, ...], experts: int, bit_widths: BitWidths = BIT_WIDTHS) -> dict[int, LayerCosts]:
    """Costs for a run with no data: every weight costs the same, and each bit quarters that."""
    costs = {}
    for layer in layers:
        # Multiples of the golden ratio break the ties, so that the wider layers are spread over the depth.
        curve = (1 + 1e-3 * (layer * _GOLDEN_RATIO % 1)) * 4.0 ** -np.array(bit_widths)
        gate_up, down = ([row] * experts for row in np.outer(_PART_SIZES, curve).tolist())
        costs[layer] = LayerCosts([0] * experts, gate_up, down)
    return costs


def _trusted(costs: LayerCosts) -> np.ndarray:
    """`[part, expert, bit width]`: each expert's costs, shrunk towards the mean of its layer."""
    own, tokens = np.array([costs.gate_up, costs.down]), np.array(costs.tokens)[:, None]
    trust = _MOST_TRUST * tokens / (tokens + _TOKENS_FOR_HALF_TRUST)
    ordinary = np.minimum(own, np.quantile(own, _ORDINARY_SHARE, axis=1, keepdims=True, method="lower"))
    return trust * own + (1 - trust) * ordinary.mean(1, keepdims=True)


def cheapest_choice(costs: np.ndarray, sizes: np.ndarray, capacity: int) -> np.ndarray:
    """Choose each item's option. Costs and sizes are `[items, options]`; sizes are small integers, ascending.

    A price on size gives a choice that is optimal but for the capacity it leaves unused. Some optimum differs
    from it in at most twice as many items as the largest change of size, so a dynamic programme over a narrow
    band around it finds one. It need only look at that many of the best items for each change of size.
    """
    if sizes[:, 0].sum() > capacity:
        raise ValueError("even the smallest options do not fit")
    items = np.arange(len(costs))
    start = priced_choice(costs, sizes, capacity)
    changes = sizes - sizes[items, start, None]
    largest = int((sizes[:, -1] - sizes[:, 0]).max())
    band = 2 * largest * largest
    spare = min(capacity - int(sizes[items, start].sum()), band)
    extra_costs = costs - costs[items, start, None]
    items = _best_for_each_change(changes, extra_costs, 2 * largest)

    # best[band + d]: the least cost of the items so far, with sizes that total d more than at the start.
    best = np.full(2 * band + 1, np.inf)
    best[band] = 0
    taken = {}
    positions = np.arange(len(best)) + largest
    padded = np.full(len(best) + 2 * largest, np.inf)
    for item in items:
        padded[positions] = best
        candidates = padded[positions - changes[item, :, None]] + extra_costs[item, :, None]
        taken[item], best = candidates.argmin(0).astype(np.int8), candidates.min(0)

    choice = start.copy()
    position = int(best[: band + spare + 1].argmin())
    for item in items[::-1]:
        choice[item] = taken[item][position]
        position -= changes[item, choice[item]]
    return choice


def _best_for_each_change(changes: np.ndarray, extra_costs: np.ndarray, count: int) -> np.ndarray:
    """The items that are among the `count` cheapest ways to make some change of size."""
    is_kept = np.zeros(len(changes), dtype=bool)
    for change in np.unique(changes[changes != 0]):
        item, option = np.nonzero(changes == change)
        is_kept[item[np.argsort(extra_costs[item, option], kind="stable")[:count]]] = True
    return np.flatnonzero(is_kept)


def priced_choice(costs: np.ndarray, sizes: np.ndarray, capacity: int) -> np.ndarray:
    """Take the upgrades that save the most for their size, until one does not fit."""
    _, item, option, extra = _upgrades(costs, sizes)
    accepted = np.cumsum(extra) <= capacity - sizes[:, 0].sum()
    choice = np.zeros(len(costs), dtype=np.int64)
    np.maximum.at(choice, item[accepted], option[accepted])
    return choice


def _upgrades(costs: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Every useful upgrade, the best first: what it saves for its size, its item, its option and its extra size."""
    items = np.arange(len(costs))
    current = np.zeros(len(costs), dtype=np.int64)
    last_rate = np.full(len(costs), np.inf)
    upgrades = []
    for _ in range(costs.shape[1] - 1):  # walks each item's lower convex hull
        growth = sizes - sizes[items, current, None]
        rates = np.where(growth > 0, (costs[items, current, None] - costs) / np.where(growth > 0, growth, 1), -np.inf)
        target = rates.argmax(1)
        last_rate = np.minimum(last_rate, rates[items, target])  # rounding must not reorder an item's steps
        useful = last_rate > 0
        upgrades.append((last_rate[useful], items[useful], target[useful], growth[items, target][useful]))
        current = np.where(useful, target, current)

    columns = [np.concatenate(column) for column in zip(*upgrades, strict=True)]
    order = np.argsort(-columns[0], kind="stable")
    return [column[order] for column in columns]
