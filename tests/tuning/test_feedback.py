import pytest
import torch

from m3q.configs.scheme import WIDTHS, Scheme
from m3q.formats.integer import round_to_nearest
from m3q.tuning import torch_kernels
from m3q.tuning.curvature import damped, gram
from m3q.tuning.feedback import round_with_feedback


def uneven_metric(size):
    mixing = torch.randn(size, size) * torch.logspace(0, -2, size)[:, None]
    return damped(gram(mixing), 0.01)


@pytest.mark.parametrize("bits", WIDTHS)
def test_each_side_of_the_feedback_lowers_the_loss(tuning, bits):
    weight, inputs, outputs = torch.randn(96, 128), uneven_metric(128), uneven_metric(96)

    def loss(rounded):
        error = rounded.decode() - weight
        return (outputs @ error @ inputs @ error.T).trace().item()

    def rounded_with(output_metrics):
        return round_with_feedback(
            [weight], [inputs], output_metrics, [Scheme(bits, 32)], tuning, torch_kernels
        ).result(0)

    plain, one_sided, two_sided = map(
        loss, (round_to_nearest(weight, Scheme(bits, 32)), rounded_with([]), rounded_with([outputs]))
    )
    assert one_sided < 0.5 * plain
    assert two_sided < 0.7 * one_sided


def test_a_batch_of_mixed_widths_equals_its_members_alone(tuning):
    weights, inputs, shared = torch.randn(4, 32, 64), [uneven_metric(64) for _ in WIDTHS], uneven_metric(32)
    together = round_with_feedback(
        list(weights), inputs, [shared], [Scheme(bits, 32) for bits in WIDTHS], tuning, torch_kernels
    )
    for member, bits in enumerate(WIDTHS):
        alone = round_with_feedback(
            [weights[member]], [inputs[member]], [shared], [Scheme(bits, 32)], tuning, torch_kernels
        )
        assert (together.result(member).codes == alone.result(0).codes).float().mean() > 0.97
        assert -(2 ** (bits - 1)) <= together.result(member).codes.min()
        assert together.result(member).codes.max().item() < 2 ** (bits - 1)
