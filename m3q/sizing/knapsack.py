"""The multiple-choice knapsack: one option for each item, the least total cost within a total size. Exact."""

import numpy as np


def cheapest_choice(costs: np.ndarray, sizes: np.ndarray, capacity: int) -> np.ndarray:
    """For `[items, options]` costs and small integer sizes, ascending along each row, the option of each item.

    A price on size gives a choice that is optimal but for the capacity it leaves unused. Some optimum differs
    from it in at most twice as many items as the largest change of size, so a dynamic programme over a narrow
    band around it finds one: M3's 14,592 items take a fraction of a second.
    """
    if sizes[:, 0].sum() > capacity:
        raise ValueError("even the smallest options do not fit")
    items = np.arange(len(costs))
    start = priced_choice(costs, sizes, capacity)
    changes = sizes - sizes[items, start, None]
    largest = int((sizes[:, -1] - sizes[:, 0]).max())
    band = 2 * largest * largest
    spare = min(capacity - int(sizes[items, start].sum()), band)

    # best[band + d]: the least cost of the items so far, with sizes that total d more than at the start.
    best = np.full(2 * band + 1, np.inf)
    best[band] = 0
    taken = np.empty((len(costs), len(best)), dtype=np.int8)
    positions = np.arange(len(best)) + largest
    padded = np.full(len(best) + 2 * largest, np.inf)
    for item in items:
        padded[positions] = best
        candidates = padded[positions - changes[item, :, None]] + (costs[item] - costs[item, start[item]])[:, None]
        taken[item], best = candidates.argmin(0), candidates.min(0)

    choice = np.empty_like(start)
    position = int(best[: band + spare + 1].argmin())
    for item in items[::-1]:
        choice[item] = taken[item, position]
        position -= changes[item, choice[item]]
    return choice


def priced_choice(costs: np.ndarray, sizes: np.ndarray, capacity: int) -> np.ndarray:
    """Take the upgrades that save the most for their size, until one does not fit."""
    items = np.arange(len(costs))
    current = np.zeros(len(costs), dtype=np.int64)
    last_rate = np.full(len(costs), np.inf)
    upgrades = []
    for _ in range(costs.shape[1] - 1):  # walks each item's lower convex hull
        growth = sizes - sizes[items, current, None]
        rates = np.where(growth > 0, (costs[items, current, None] - costs) / np.maximum(growth, 1), -np.inf)
        target = rates.argmax(1)
        last_rate = np.minimum(last_rate, rates[items, target])  # rounding must not reorder an item's steps
        useful = last_rate > 0
        upgrades.append((last_rate[useful], items[useful], target[useful], growth[items, target][useful]))
        current = np.where(useful, target, current)

    rate, item, option, extra = (np.concatenate(column) for column in zip(*upgrades, strict=True))
    order = np.argsort(-rate, kind="stable")
    accepted = order[np.cumsum(extra[order]) <= capacity - sizes[:, 0].sum()]
    choice = np.zeros(len(costs), dtype=np.int64)
    np.maximum.at(choice, item[accepted], option[accepted])
    return choice
