"""Choose the widths with the least predicted loss within a budget of bits."""

import math
from collections.abc import Mapping

import numpy as np

from m3q.configs.measurement import LayerCosts
from m3q.configs.plan import LayerWidths
from m3q.configs.recipe import Mix
from m3q.configs.scheme import WIDTHS
from m3q.quantize.knapsack import cheapest_choice

_PART_SIZES = np.array([2, 1])  # gate+up and down
# Other text routes differently, so an expert's own figure never counts for more than its layer's mean. One that
# few tokens reached is not unimportant, only unknown, and its figure counts for less still.
_MOST_TRUST = 0.5
_TOKENS_FOR_HALF_TRUST = 32
# One expert can cost twenty times the rest of its layer together, as in granite's last. It says nothing about them.
_ORDINARY_SHARE = 0.9
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def solve(costs: Mapping[int, LayerCosts], bits: float, mix: Mix) -> dict[int, LayerWidths]:
    layers = sorted(costs)
    table = np.stack([_trusted(costs[layer]) for layer in layers])  # [layer, part, expert, width]
    # Where the costs tie, the wider choice wins, so that the budget is used.
    table += (table.mean() or 1) * 1e-12 / np.array(WIDTHS)
    if mix is Mix.LAYER:
        items, sizes = table.sum((1, 2), keepdims=True), np.ones((len(layers), 1, 1), dtype=int)
    else:
        if bits >= WIDTHS[1]:  # only evidence may condemn an expert to the narrowest width
            unreached = np.array([costs[layer].tokens for layer in layers]) == 0
            table[..., 0] += unreached[:, None] * table.sum()
        items, sizes = table, np.broadcast_to(_PART_SIZES[:, None], table.shape[:3])
    capacity = math.floor(bits * sizes.sum() + 1e-9)  # 3.2 is not exact in binary
    choice = cheapest_choice(items.reshape(-1, len(WIDTHS)), np.outer(sizes, WIDTHS), capacity)
    widths = np.broadcast_to(np.array(WIDTHS)[choice].reshape(sizes.shape), table.shape[:3])
    return {layer: LayerWidths(*map(tuple, parts)) for layer, parts in zip(layers, widths.tolist(), strict=True)}


def even_costs(layers: tuple[int, ...], experts: int) -> dict[int, LayerCosts]:
    """For a run with no data: every weight costs the same, and each bit quarters that."""
    costs = {}
    for layer in layers:
        # Multiples of the golden ratio break the ties, so that the wider layers are spread over the depth.
        curve = (1 + 1e-3 * (layer * _GOLDEN_RATIO % 1)) * 4.0 ** -np.array(WIDTHS)
        gate_up, down = ([row] * experts for row in np.outer(_PART_SIZES, curve).tolist())
        costs[layer] = LayerCosts([0] * experts, gate_up, down)
    return costs


def _trusted(costs: LayerCosts) -> np.ndarray:
    own, tokens = np.array([costs.gate_up, costs.down]), np.array(costs.tokens)[:, None]
    trust = _MOST_TRUST * tokens / (tokens + _TOKENS_FOR_HALF_TRUST)
    ordinary = np.minimum(own, np.quantile(own, _ORDINARY_SHARE, axis=1, keepdims=True, method="lower"))
    return trust * own + (1 - trust) * ordinary.mean(1, keepdims=True)
