from itertools import product

import numpy as np
import pytest

from m3q.configs.budget import Mix
from m3q.configs.measurement import LayerCosts
from m3q.configs.plan import BIT_WIDTHS, LayerWidths, Plan
from m3q.quantize.allocate import even_costs, predicted_loss, solve


def layer_costs(gate_up, down, tokens):
    curve = 4.0 ** -np.array(BIT_WIDTHS)
    return LayerCosts(list(map(int, tokens)), np.outer(gate_up, curve).tolist(), np.outer(down, curve).tolist())


def random_costs(seed, layers, experts):
    rng = np.random.default_rng(seed)
    return {
        layer: layer_costs(*rng.lognormal(rng.normal(), 1, (2, experts)), rng.integers(0, 9000, experts))
        for layer in range(3, 3 + layers)
    }


def mean_bits(widths):
    return Plan(128, 8, widths).expert_bits


@pytest.mark.parametrize("seed", range(8))
def test_budget_is_a_ceiling_met_to_a_hundredth(seed):
    bits = float(np.random.default_rng(seed).uniform(2, 8))
    assert bits - 0.01 <= mean_bits(solve(random_costs(seed, 12, 32), bits, Mix.EXPERT)) <= bits


@pytest.mark.parametrize("bits", [1.9, 2.2, 2.9, 4.1])
def test_half_steps_are_solved_as_well_as_by_trying_every_choice(bits):
    options, rng = (1.5, 2, 2.5, 3, 8), np.random.default_rng(0)
    costs = {0: LayerCosts([999] * 2, *(rng.lognormal(0, 0.5, (2, 2, 5)) * 4.0 ** -np.array(options)).tolist())}
    every = ({0: LayerWidths((2.5, up), (one, other))} for up, one, other in product(options, repeat=3))
    allowed = [each for each in every if mean_bits(each) <= bits]
    found = solve(costs, bits, Mix.EXPERT, {(0, "gate_up", 0): 2.5}, options)
    assert found == min(allowed, key=lambda each: predicted_loss(costs, each, options))


def test_format_with_one_bit_width_leaves_nothing_to_solve():
    assert solve(even_costs((0,), 2, (2.5,)), 2.5, Mix.EXPERT, None, (2.5,)) == {0: ((2.5, 2.5), (2.5, 2.5))}


def test_m3_size_problem_meets_its_budget():
    assert 3.1999 < mean_bits(solve(random_costs(0, 57, 128), 3.2, Mix.EXPERT)) <= 3.2


@pytest.mark.parametrize("mix", Mix)
@pytest.mark.parametrize("bits", BIT_WIDTHS)
def test_whole_bits_with_no_data_give_that_width_everywhere(bits, mix):
    widths = solve(even_costs((0, 1, 2), 4), bits, mix)
    assert {width for layer in widths.values() for width in layer.gate_up + layer.down} == {bits}


@pytest.mark.parametrize("mix", Mix)
def test_spare_bits_with_no_data_are_spread_over_the_depth(mix):
    widths = solve(even_costs(tuple(range(3, 60)), 4), 3.2, mix)
    for third in (range(3, 22), range(22, 41), range(41, 60)):
        assert mean_bits({layer: widths[layer] for layer in third}) == pytest.approx(3.2, abs=0.07)


def test_bits_go_to_the_costly_layer_and_expert():
    costs = {0: layer_costs([2] * 4, [1] * 4, [999] * 4), 1: layer_costs([4, 4, 4, 4], [2, 2, 2, 7], [999] * 4)}
    assert solve(costs, 3.5, Mix.LAYER) == {0: ((3,) * 4, (3,) * 4), 1: ((4,) * 4, (4,) * 4)}
    assert solve(costs, 3.05, Mix.EXPERT) == {0: ((3,) * 4, (3,) * 4), 1: ((3,) * 4, (3, 3, 3, 4))}


def test_unreached_expert_is_treated_as_an_average_one():
    costs = {0: layer_costs([0, 1, 1, 1, 9, 9], [0, 1, 1, 1, 9, 9], [0] + [5000] * 5)}
    gate_up = solve(costs, 2.67, Mix.EXPERT)[0].gate_up
    assert gate_up[0] > min(gate_up[1:4])


def test_unreached_expert_escapes_the_narrowest_width_even_in_a_cheap_layer():
    costs = {0: layer_costs([1] * 4, [1] * 4, [0, 999, 999, 999]), 1: layer_costs([99] * 4, [99] * 4, [999] * 4)}
    gate_up, down = solve(costs, 3, Mix.EXPERT)[0]
    assert (gate_up, down[0]) == ((3, 2, 2, 2), 3)


def test_one_very_costly_expert_does_not_widen_its_neighbours():
    costs = {layer: layer_costs([2] * 31 + [last], [1] * 32, [999] * 32) for layer, last in enumerate([2, 2, 2, 5000])}
    gate_up = solve(costs, 3.2, Mix.EXPERT)[3].gate_up
    assert gate_up[-1] == 8
    assert max(gate_up[:-1]) <= 4


def test_costs_of_zero_still_use_the_budget():
    assert mean_bits(solve({0: layer_costs([0] * 4, [0] * 4, [0] * 4)}, 3, Mix.EXPERT)) == 3
