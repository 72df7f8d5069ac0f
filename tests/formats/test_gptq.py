import pytest
import torch

from m3q.configs.plan import GROUP_SIZES, INTEGER_BIT_WIDTHS
from m3q.formats import gptq
from m3q.formats.base import TensorSpec
from m3q.formats.integer import round_to_nearest
from m3q.formats.table import INT


def random_weight(seed):
    weight = torch.randn(96, 256, generator=torch.Generator().manual_seed(seed)).bfloat16().float()
    weight[0] = 0
    weight[1, :2] = torch.tensor([9.0, -9.0])  # a tie for the peak
    return weight


@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("bits", INTEGER_BIT_WIDTHS)
def test_plain_rounding_packs_to_the_bytes_that_auto_round_writes(bits, group_size):
    from auto_round.data_type.int import quant_tensor_sym
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    weight = random_weight(bits)
    linear = torch.nn.Linear(256, 96, bias=False)
    linear.weight.data, scales, zero_point = quant_tensor_sym(weight, bits=bits, group_size=group_size)
    theirs = QuantLinear(bits, group_size, 256, 96, bias=False)
    theirs.pack(linear, scales.view(96, -1), zero_point, device="cpu")

    ours = INT.encode(round_to_nearest(weight, INT.scheme(bits, group_size)))
    # A group of zeros decodes to zeros under either sign of its scale.
    ours["scales"][:, 0] = ours["scales"][:, 0].copysign(theirs.scales[:, 0])
    for suffix, tensor in ours.items():
        assert tensor.numpy().tobytes() == getattr(theirs, suffix).contiguous().numpy().tobytes(), suffix


@pytest.mark.parametrize("bits", INTEGER_BIT_WIDTHS)
def test_packed_weight_has_the_announced_layout_and_decodes_exactly(bits):
    scheme = INT.scheme(bits, 64)
    weight = round_to_nearest(random_weight(bits), scheme)
    parts = INT.encode(weight)
    specs = {suffix: TensorSpec.of(tensor) for suffix, tensor in parts.items()}
    assert specs == scheme.layout((96, 256))
    assert INT.scheme_of((96, 256), specs) == scheme
    assert torch.equal(gptq.Gptq().decode(parts), weight.decode())


def test_scales_stay_finite_for_weights_beyond_f16():
    weight = round_to_nearest(torch.full((32, 32), 1e7), INT.scheme(2, 32))
    assert weight.decode().isfinite().all()
