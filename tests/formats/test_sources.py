"""The formats in which MiniMax and NVIDIA publish."""

import pytest
import torch

from m3q.formats import fp4
from m3q.formats.base import TensorSpec
from m3q.formats.fp8 import BlockFp8, Mxfp8
from m3q.formats.table import formats_for


def decode(parts, shape, config=None):
    specs = {suffix: TensorSpec.of(tensor) for suffix, tensor in parts.items()}
    format = next(format for format in formats_for(config or {}) if format.claims(specs))
    assert format.layout(shape, format.scheme_of(shape, specs), specs) == specs
    return format, format.decode(parts).float()


def fp8_ones(*shape):
    return torch.ones(shape).to(torch.float8_e4m3fn)


@pytest.mark.parametrize("suffix", ["weight_scale_inv", "weight_scale"])
def test_mxfp8_scale_bytes_are_exponents(suffix):
    parts = {"weight": fp8_ones(1, 64), suffix: torch.tensor([[127, 120]], dtype=torch.uint8)}
    format, weight = decode(parts, (1, 64), {"weight_block_size": [1, 32]})
    assert isinstance(format, Mxfp8)
    assert weight.tolist() == [[1.0] * 32 + [2**-7] * 32]


def test_block_fp8_scale_changes_at_row_128_of_192():
    parts = {"weight": fp8_ones(192, 160), "weight_scale_inv": torch.tensor([[2.0, 3.0], [5.0, 7.0]])}
    format, weight = decode(parts, (192, 160))
    assert isinstance(format, BlockFp8)
    assert weight[:, 0].tolist() == [2.0] * 128 + [5.0] * 64
    assert weight[-1].tolist() == [5.0] * 128 + [7.0] * 32


def test_block_fp8_takes_its_block_from_the_config():
    parts = {"weight": fp8_ones(64, 32), "weight_scale_inv": torch.tensor([[2.0], [5.0]])}
    assert decode(parts, (64, 32), {"weight_block_size": [32, 32]})[1][:, 0].tolist() == [2.0] * 32 + [5.0] * 32


def test_fp4_codes_decode_as_compressed_tensors_decodes_them():
    helpers = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers")
    every_byte = torch.arange(256, dtype=torch.uint8).view(8, 32)
    expected = helpers.unpack_fp4_from_uint8(every_byte, 8, 64, dtype=torch.float32)
    assert torch.equal(fp4.decode(every_byte, torch.ones(8, 1)), expected)


@pytest.mark.parametrize("scalar_shape", [(), (1,)])
@pytest.mark.parametrize(
    ("codes", "global_scale", "value"),
    [("weight_packed", "weight_global_scale", 4.0), ("weight", "weight_scale_2", 0.25)],
)
def test_nvfp4_dialects_hold_reciprocal_global_scales(codes, global_scale, value, scalar_shape):
    parts = {
        codes: torch.full((1, 16), 0xF1, dtype=torch.uint8),  # 0.5, then -6
        "weight_scale": torch.tensor([[2.0, 8.0]]).to(torch.float8_e4m3fn),
        global_scale: torch.full(scalar_shape, value),
    }
    assert decode(parts, (1, 32))[1].tolist() == [[0.25, -3.0] * 8 + [1.0, -12.0] * 8]
