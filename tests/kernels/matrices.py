"""Random packed matrices, beside their values in float64."""

import pytest
import torch

from m3q.formats import bitstream
from m3q.kernels.packed import PackedMatrices, TrellisMatrices

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The relative error of a few roundings in each type. The trellis rounds its rotated inputs to F16 three times.
INTEGER_TOLERANCE = {torch.bfloat16: 8e-3, torch.float16: 1e-3}
TRELLIS_TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 2.5e-3}
on_gpu = pytest.mark.gpu


def random_integers(shape, widths, group_size=128, gain=1.0):
    matrices, decoded = PackedMatrices(shape, widths, group_size, DEVICE), []
    for number, bits in enumerate(widths):
        codes = torch.randint(2**bits, shape, dtype=torch.uint8, device=DEVICE)
        scales = matrices.scales[number].uniform_(-1, 1).mul_(gain * 6 / 2**bits / shape[1] ** 0.5)
        matrices.words_of(number).copy_(bitstream.pack(codes, bits))
        decoded.append((codes.double() - 2 ** (bits - 1)) * scales.double().repeat_interleave(group_size, dim=1))
    return matrices, decoded


def random_trellis(shape, widths, codebook, gain):
    matrices = TrellisMatrices(shape, widths, codebook, DEVICE)
    matrices.words.random_(-(2**31), 2**31)
    magnitudes = torch.rand(matrices.column_scales.shape, device=DEVICE) + 0.5
    matrices.column_scales.copy_(magnitudes * torch.randn_like(magnitudes).sign())
    for scales, code in zip(matrices.row_scales, matrices.codes, strict=True):
        scales.uniform_(-1, 1).mul_(gain / (74 if code.is_escape else 128) / (128 * shape[1]) ** 0.5)
    return matrices, [matrices.decode(number).double() for number in range(len(widths))]


def assert_rows_close(found, expected, tolerance=INTEGER_TOLERANCE):
    assert ((found - expected).norm(dim=-1) <= tolerance[found.dtype] * expected.norm(dim=-1)).all()
