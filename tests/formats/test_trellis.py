"""The trellis format against its specification, its search against a plain one, and its encoder against integers."""

import hashlib
import re

import numpy as np
import pytest
import torch

from m3q.configs.recipe import PRESETS, Effort
from m3q.errors import InputError
from m3q.formats.integer import round_to_nearest
from m3q.formats.quantizer import block_ldl
from m3q.formats.table import INT, format_named
from m3q.formats.trellis.code import (
    BIT_WIDTHS,
    CODEBOOKS,
    DEFAULT_CODEBOOK,
    MOST_DOUBLINGS,
    code_for,
    codewords,
    pack,
    unpack,
)
from m3q.formats.trellis.encode import quantize
from m3q.formats.trellis.viterbi import cpu_search, reference_search
from m3q.formats.trellis.weight import TrellisWeight, layout
from m3q.kernels import tuning_torch
from m3q.quantize.ldlq import ldlq
from tests.formats.trellis_page import PAGE, decode_as_the_page_says

QUICK = "octagon12"
DIGESTS = {"octagon12": "4a29a10c4627", "octagon14": "f1e57329102c", "octagon16": "314df9c14676"}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def random_weight(rows, columns, bits, codebook=DEFAULT_CODEBOOK):
    shapes = layout(rows, columns, bits)
    rings = torch.empty(shapes["rings"][1], dtype=shapes["rings"][0]).random_(-(2**31), 2**31)
    scales = (torch.randn(shapes[name][1]).to(shapes[name][0]) for name in ("row_scales", "column_scales"))
    return TrellisWeight(rings, *scales, code_for(codebook, bits))


def uneven_hessian(size):
    mixing = torch.randn(size, size) * torch.logspace(0, -2, size)[:, None]
    hessian = mixing.T @ mixing
    return hessian / hessian.diagonal().mean() + 0.01 * torch.eye(size)


def proxy_loss(decoded, weight, inputs=None, outputs=None):
    error = decoded - weight
    weighted = error if inputs is None else error @ inputs
    return ((weighted if outputs is None else outputs @ weighted) * error).sum().item()


def rounded(weight, inputs=(), outputs=(), bits=3, **options):
    return quantize([weight], inputs, outputs, [bits], codebook=QUICK, **options)[0].decode()


@pytest.mark.parametrize("codebook", CODEBOOKS)
def test_a_decoder_written_from_the_page_agrees(codebook):
    for bits in BIT_WIDTHS:
        weight = random_weight(8, 256, bits, codebook)
        scales = weight.row_scales.double().numpy(), weight.column_scales.double().numpy()
        expected = decode_as_the_page_says(weight.rings.numpy(), *scales, codebook)
        np.testing.assert_allclose(weight.decode().numpy(), expected, rtol=1e-6)


def test_the_example_on_the_page_is_right():
    example = PAGE.read_text("utf-8").partition("### An example")[2]
    words = [int(word, 16) for word in re.findall(r"0x\w{8}", example)[:12]]
    code = code_for("octagon14", 3)
    pairs = codewords(code, "cpu")[unpack(torch.tensor(words).int(), code)].int().tolist()
    shown = re.findall(r"^\| (\d+) \|.*\((-?\d+), (-?\d+)\)", example.replace("−", "-"), re.M)
    assert len(shown) == 3
    assert all(pairs[int(t)] == [int(first), int(second)] for t, first, second in shown)


def test_codebooks_that_checkpoints_name_never_change():
    digests = {
        name: hashlib.sha256(b"".join(codewords(code, "cpu").numpy().astype("<i2").tobytes() for code in codes))
        for name, codes in CODEBOOKS.items()
    }
    assert {name: digest.hexdigest()[:12] for name, digest in digests.items()} == DIGESTS


def test_shards_decode_to_their_part_of_the_matrix_and_bad_cuts_are_refused():
    weight = random_weight(24, 384, 2.5)
    assert torch.equal(weight.shard(slice(4, 12), slice(128, None)).decode(), weight.decode()[4:12, 128:])
    assert torch.equal(torch.cat([half.decode() for half in weight.split(12)]), weight.decode())
    for rows, columns in ((slice(2, 6), slice(None)), (slice(None), slice(64, 192)), (slice(None), slice(192))):
        with pytest.raises(ValueError, match="cut a ring or a Hadamard block"):
            weight.shard(rows, columns)


def searched(codes, rings, lists=1):
    """Targets, among them zeros and wild ones, and their rows' doublings."""
    deviations = torch.tensor([code.deviation for code in codes]).view(-1, 1, 1)
    targets = torch.randn(lists, len(codes), rings, 128) * deviations
    targets[0, :, 0], targets[0, :, 1, :3] = 0, torch.tensor([1e9, torch.nan, -torch.inf])
    return targets, torch.randint(MOST_DOUBLINGS + 1, (lists, len(codes), rings, 4), dtype=torch.int32)


def test_fast_search_finds_the_reference_rings():
    codes = [code_for(DEFAULT_CODEBOOK, bits) for bits in BIT_WIDTHS]
    given = searched(codes, 3)
    assert torch.equal(cpu_search(*given, codes), reference_search(*given, codes))


@pytest.mark.parametrize("loudness", [1, 3, 100])
def test_rings_close_however_far_their_targets_are(loudness):
    codes = [code_for(QUICK, bits) for bits in BIT_WIDTHS]
    targets, doublings = searched(codes, 64)
    windows = cpu_search(loudness * targets, doublings, codes)
    assert all(torch.equal(unpack(pack(own, code), code), own) for own, code in zip(windows[0], codes, strict=True))


def test_threads_share_the_search_without_changing_it(monkeypatch):
    codes = [code_for(QUICK, 3)]
    given = searched(codes, 70)
    alone = cpu_search(*given, codes)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert torch.equal(cpu_search(*given, codes), alone)


def test_rows_that_matter_more_get_more_of_their_rings_bits():
    weight, outputs = torch.randn(64, 256), torch.randn(64).exp().diag()
    blind, knowing = (proxy_loss(rounded(weight, outputs=given), weight, None, outputs) for given in ([], [outputs]))
    assert knowing < 0.85 * blind


def test_squared_error_on_gaussian_weights_at_every_width():
    weight = torch.randn(64, 256)
    most = dict(zip(BIT_WIDTHS, (0.152, 0.078, 0.040, 0.0208, 0.0108, 0.0058, 0.00011), strict=True))
    for bits, quantized in zip(BIT_WIDTHS, quantize([weight] * len(most), [], [], BIT_WIDTHS), strict=True):
        stored = {name: getattr(quantized, name) for name in layout(64, 256, bits)}
        assert {name: (each.dtype, each.shape) for name, each in stored.items()} == layout(64, 256, bits)
        # No code of this many bits can do better than the left side.
        assert 4**-bits < proxy_loss(quantized.decode(), weight) / weight.square().sum() < most[bits]


def test_plain_rounding_keeps_each_rows_length_along_itself():
    weight, format = torch.randn(8, 512), format_named("trellis")
    weight[3] = 0
    decoded = format.round_to_nearest(weight, format.scheme(2)).decode()
    torch.testing.assert_close((decoded * weight).sum(1), weight.square().sum(1), rtol=0.005, atol=0)


def test_costs_are_those_of_real_rounding():
    weight, format = torch.randn(16, 512) * torch.rand(16, 1).add(0.5), format_named("trellis")
    found = [(each.decode() - weight).square().sum() for each in quantize([weight] * 7, [], [], BIT_WIDTHS)]
    expected = format.expected_errors(weight, torch.full((16, 1), 512), tuning_torch)
    torch.testing.assert_close(torch.stack(found), expected, rtol=0.25, atol=0)


def test_block_ldl_leaves_a_block_diagonal():
    hessian = uneven_hessian(96)
    inverse = torch.linalg.inv(block_ldl(hessian, 32) + torch.eye(96))
    outside = (inverse @ hessian @ inverse.T) * (1 - torch.block_diag(*torch.ones(3, 32, 32)))
    assert outside.abs().max() < 1e-4


@pytest.mark.parametrize("bits", [2, 3])
def test_each_side_of_the_feedback_lowers_the_loss(bits):
    weight, inputs, outputs = torch.randn(64, 256), uneven_hessian(256), uneven_hessian(64)
    plain, one_sided, two_sided = (
        proxy_loss(rounded(weight, *hessians, bits, row_blocks=4), weight, inputs, outputs)
        for hessians in (([], []), ([inputs], []), ([inputs], [outputs]))
    )
    assert one_sided < 0.4 * plain
    assert two_sided < 0.8 * one_sided


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_it_beats_integers_with_and_without_feedback(bits):
    weight, scheme, tuning = torch.randn(32, 512), INT.scheme(bits, 128), PRESETS[Effort.FAST].tuning
    nearest = round_to_nearest(weight, scheme).decode()
    assert proxy_loss(rounded(weight, bits=bits), weight) < 0.6 * proxy_loss(nearest, weight)

    inputs, outputs = (uneven_hessian(size) + 0.2 * torch.eye(size) for size in (512, 32))
    integers = ldlq([weight], [inputs], [outputs], INT.quantizer([scheme], [weight], tuning_torch), tuning).result(0)
    trellis = rounded(weight, [inputs], [outputs], bits, row_blocks=tuning.row_blocks)
    assert proxy_loss(trellis, weight, inputs, outputs) < 0.7 * proxy_loss(integers.decode(), weight, inputs, outputs)


def test_a_batch_of_mixed_widths_loses_what_its_members_do_alone():
    weights, inputs, shared = torch.randn(3, 24, 256), [uneven_hessian(256) for _ in range(3)], uneven_hessian(24)
    together = quantize(list(weights), inputs, [shared], [2.5, 8, 4], codebook=QUICK, row_blocks=2)
    for weight, own, found in zip(weights, inputs, together, strict=True):
        alone = rounded(weight, [own], [shared], found.code.bits, row_blocks=2)
        expected = proxy_loss(alone, weight, own, shared)
        assert proxy_loss(found.decode(), weight, own, shared) == pytest.approx(expected, rel=0.1)


def test_outlier_rows_and_columns_each_keep_their_own_precision():
    weight = torch.randn(64, 512) * torch.logspace(-6, 3, 64)[:, None]
    weight[:, 7] *= 50
    weight[:, 256:384] *= 0.05
    weight[5], weight[:, 9] = 0, 0
    error = rounded(weight) - weight
    assert not error[5].any()
    assert error.square().sum() < 0.05 * weight.square().sum()
    assert (error[:, 8:].square().sum(1) <= 0.2 * weight[:, 8:].square().sum(1)).all()
    relative = error / weight.norm(dim=1, keepdim=True).clamp_min(1e-30)
    assert relative[:, 256:384].square().sum() < 0.01 * relative[:, 128:256].square().sum()


def test_a_single_huge_weight_survives_and_spoils_only_its_row():
    weight = torch.randn(256, 1024)
    weight[3, 700] = 100
    error = rounded(weight, bits=2) - weight
    assert error[3, 700].abs() < 15
    assert error[4:].square().mean() < 0.085


def test_inputs_with_outlier_channels_cost_little():
    weight, sizes = torch.randn(64, 256), torch.ones(256)
    sizes[[3, 200]] = 3000
    # Of a loss of about 0.02 for each of the 256 channels, without the outliers.
    assert proxy_loss(rounded(weight, [sizes.diag()]), weight, sizes.diag()) / 64 < 2 * 0.02 * 256


def test_rows_that_are_nearly_dead_are_not_overloaded_by_feedback():
    weight, outputs = torch.randn(64, 256), uneven_hessian(64)
    weight[1::2] *= 1e-4
    plain, fed = (proxy_loss(rounded(weight, [], side), weight, None, outputs) for side in ([], [outputs]))
    assert fed < 0.3 * plain


def test_a_matrix_of_zeros_stays_zero():
    assert not rounded(torch.zeros(8, 128), [uneven_hessian(128)], [uneven_hessian(8)]).any()


@pytest.mark.parametrize(
    ("shape", "bits", "codebook", "words"),
    [
        ((8, 192), 3, QUICK, "multiples of 4 × 128"),
        ((6, 128), 3, QUICK, "multiples of 4 × 128"),
        ((8, 128), 5, QUICK, "cannot have 5 bits"),
        ((8, 128), 3, "e8", "Upgrade m3q"),
    ],
)
def test_what_a_trellis_cannot_hold_is_refused(shape, bits, codebook, words):
    with pytest.raises(InputError, match=words):
        quantize([torch.ones(shape)], [], [], [bits], codebook=codebook)
