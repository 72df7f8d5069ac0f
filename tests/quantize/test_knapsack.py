import numpy as np
import pytest

from m3q.quantize.allocate import cheapest_choice


def least_cost_by_full_table(costs, sizes, capacity):
    best = np.zeros(capacity + 1)
    for item_costs, item_sizes in zip(costs, sizes, strict=True):
        shifted = [np.pad(best, (size, 0), constant_values=np.inf)[: capacity + 1] for size in item_sizes]
        best = (np.array(shifted) + item_costs[:, None]).min(0)
    return best[-1]


@pytest.mark.parametrize("seed", range(40))
def test_choice_is_optimal_and_fits(seed):
    rng = np.random.default_rng(seed)
    items = int(rng.choice([1, 3, 10, 400]))
    sizes = np.outer(rng.integers(1, 3, items), [2, 3, 4, 8])
    # Odd seeds give costs that are neither convex nor falling, and that tie.
    costs = rng.integers(0, 6, (items, 4)) if seed % 2 else np.outer(rng.lognormal(0, 2, items), 4.0 ** -sizes[0])
    capacity = int(rng.integers(sizes[:, 0].sum(), sizes[:, -1].sum() + 5))

    chosen = np.arange(items), cheapest_choice(costs.astype(float), sizes, capacity)
    assert sizes[chosen].sum() <= capacity
    assert costs[chosen].sum() == pytest.approx(least_cost_by_full_table(costs, sizes, capacity), rel=1e-9)


def test_impossible_capacity_is_an_error():
    with pytest.raises(ValueError, match="do not fit"):
        cheapest_choice(np.ones((2, 2)), np.array([[2, 3], [2, 3]]), 3)
