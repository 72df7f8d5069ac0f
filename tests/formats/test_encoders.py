"""Seeded properties of the FP4, MXFP8 and pack-quantized writers, held against compressed-tensors."""

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA

from m3q.configs.plan import INTEGER_BIT_WIDTHS
from m3q.formats import fp4, mxfp4, nvfp4
from m3q.formats.fp8 import Mxfp8
from m3q.formats.pack_quantized import PackQuantized

SEEDS = range(5)
SCALINGS = {"nvfp4": nvfp4.SCALING, "mxfp4": mxfp4.SCALING}


def weights(seed, decades=2):
    """Heavy tails, rows of very different sizes, and a row of zeros."""
    torch.manual_seed(seed)
    weight = torch.randn(16, 96).pow(3) * torch.logspace(0, -decades, 16)[:, None] * 10.0 ** (4 * seed - 10)
    weight[seed] = 0
    return weight.bfloat16()


def test_fp4_rounds_and_packs_every_value_and_tie_as_compressed_tensors_does():
    values = torch.arange(-8, 8, 1 / 16).view(2, -1)
    expected = FP4_E2M1_DATA.cast_to_fp4(values.clone())
    assert torch.equal(fp4.nearest(values), expected)
    assert torch.equal(fp4.decode(fp4.pack(expected), torch.ones(2, 1)), expected)
    assert torch.equal(fp4.pack(expected.abs()), pack_fp4_to_uint8(expected.abs()))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", SCALINGS)
def test_plain_fp4_is_within_a_quarter_of_each_groups_peak(name, seed):
    weight, scaling = weights(seed), SCALINGS[name]
    rounded = fp4.round_to_nearest(weight, scaling)
    low, high = scaling.byte_range
    assert low <= rounded.scale_bytes.min() and rounded.scale_bytes.max() <= high
    size = scaling.group_size
    misses = (rounded.decode() - weight).abs().unflatten(1, (-1, size))
    # NVFP4's smallest scale bounds how finely a very small group is rounded.
    floor = nvfp4.SMALLEST_SCALE * rounded.global_scale if name == "nvfp4" else 0
    assert (misses <= weight.float().abs().unflatten(1, (-1, size)).amax(-1, keepdim=True) / 4 + floor).all()


@pytest.mark.parametrize("name", SCALINGS)
def test_matrix_of_zeros_has_finite_scales_in_either_dialect(name):
    rounded = fp4.round_to_nearest(torch.zeros(2, 32), SCALINGS[name])
    assert not rounded.decode().any()
    assert rounded.global_scale > 0 and (1 / rounded.global_scale).isfinite()


@pytest.mark.parametrize("seed", SEEDS)
def test_mxfp8_clips_nothing_and_rounds_its_own_values_to_themselves(seed):
    weight = weights(seed, decades=12)
    decoded = Mxfp8().round_to_nearest(weight, Mxfp8().scheme()).decode(torch.bfloat16)
    peaks = weight.float().abs().unflatten(1, (-1, 32)).amax(-1).repeat_interleave(32, dim=1)
    assert ((decoded.float() - weight).abs() <= weight.float().abs() / 16 + peaks / 2**17).all()
    assert torch.equal(Mxfp8().round_to_nearest(decoded, Mxfp8().scheme()).decode(torch.bfloat16), decoded)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("bits", INTEGER_BIT_WIDTHS)
def test_pack_quantized_reads_what_compressed_tensors_packs(bits, seed):
    torch.manual_seed(seed)
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (3, 32 * (seed + 1)), dtype=torch.int8)
    scales = torch.randn(3, seed + 1).half()
    parts = {
        "weight_packed": pack_to_int32(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(codes.shape),
    }
    assert torch.equal(PackQuantized().decode(parts), codes * scales.float().repeat_interleave(32, dim=1))
