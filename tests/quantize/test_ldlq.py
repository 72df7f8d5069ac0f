import pytest
import torch

from m3q.configs.plan import BIT_WIDTHS
from m3q.formats.integer import round_to_nearest
from m3q.formats.table import INT
from m3q.kernels import tuning_torch
from m3q.quantize.hessian import damped, gram
from m3q.quantize.ldlq import ldlq


def quantizer(bit_widths):
    return INT.quantizer([INT.scheme(bits, 32) for bits in bit_widths], [torch.empty(0)], tuning_torch)


def uneven_metric(size):
    mixing = torch.randn(size, size) * torch.logspace(0, -2, size)[:, None]
    return damped(gram(mixing), 0.01)


@pytest.mark.parametrize("bits", BIT_WIDTHS)
def test_each_side_of_the_feedback_lowers_the_loss(tuning, bits):
    weight, inputs, outputs = torch.randn(96, 128), uneven_metric(128), uneven_metric(96)

    def loss(rounded):
        error = rounded.decode() - weight
        return (outputs @ error @ inputs @ error.T).trace().item()

    def rounded_with(output_hessians):
        return ldlq([weight], [inputs], output_hessians, quantizer([bits]), tuning).result(0)

    plain, one_sided, two_sided = map(
        loss, (round_to_nearest(weight, INT.scheme(bits, 32)), rounded_with([]), rounded_with([outputs]))
    )
    assert one_sided < 0.5 * plain
    assert two_sided < 0.7 * one_sided


def test_a_batch_of_mixed_widths_equals_its_members_alone(tuning):
    weights, inputs, shared = torch.randn(4, 32, 64), [uneven_metric(64) for _ in BIT_WIDTHS], uneven_metric(32)
    together = ldlq(list(weights), inputs, [shared], quantizer(BIT_WIDTHS), tuning)
    for member, bits in enumerate(BIT_WIDTHS):
        alone = ldlq([weights[member]], [inputs[member]], [shared], quantizer([bits]), tuning)
        assert (together.result(member).codes == alone.result(0).codes).float().mean() > 0.97
        assert -(2 ** (bits - 1)) <= together.result(member).codes.min()
        assert together.result(member).codes.max().item() < 2 ** (bits - 1)
