import math

import pytest
import torch

from m3q.models.activation import Activation
from m3q.models.families.table import family_of
from tests import tiny

M3 = family_of(tiny.m3_config()).architecture(tiny.m3_config()).activation


def test_m3_clamps_the_gate_above_and_up_on_both_sides():
    values = [-10.0, 1.0, 10.0]
    for gate in values:
        for up in values:
            clamped = min(gate, 7)
            expected = clamped / (1 + math.exp(-1.702 * clamped)) * (max(-7, min(up, 7)) + 1)
            assert M3(torch.tensor([gate, up])).item() == pytest.approx(expected, rel=1e-5)
            assert Activation()(torch.tensor([gate, up])).item() != pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("activation", [Activation(), M3])
def test_slopes_equal_autograd(activation):
    gate_up = (torch.randn(50, 16, generator=torch.Generator().manual_seed(0)) * 6).requires_grad_()
    expected = activation(gate_up)
    value, slopes = activation.with_slopes(gate_up.detach())
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(slopes.flatten(-2), torch.autograd.grad(expected.sum(), gate_up)[0])
