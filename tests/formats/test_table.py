"""What every format must do. A new row of `FORMATS` is covered with no change here."""

import ast
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import m3q
from m3q.configs.plan import GROUP_SIZES
from m3q.formats.base import DTYPES, TensorSpec
from m3q.formats.pack_quantized import AffinePackQuantized
from m3q.formats.scaled import ScaledFp8, ScaledIntegers
from m3q.formats.table import FORMATS, INPUT_SUFFIXES, WEIGHT_SUFFIXES
from m3q.kernels.holders import EncodedHolder, holder_type
from tests.formats.toy import TOY, install

# The forms that a config, or the shapes of the tensors, give to a row of the table.
VARIANTS = (
    AffinePackQuantized("bytes"),
    AffinePackQuantized("packed", padded_bits=3),
    ScaledFp8(1, 0),
    ScaledFp8(1, 0, is_flat=True),
    ScaledFp8(128, 128),
    ScaledIntegers(1, 32),
)
TABLE = (TOY, *FORMATS)
each_format = pytest.mark.parametrize("format", (*TABLE, *VARIANTS), ids=lambda format: format.name)
seeded = settings(max_examples=12, derandomize=True, database=None, deadline=None)
FP8_ERROR = 0.04  # E4M3 spends most of its eight bits on range


def schemes_of(format):
    widths = [format.padded_bits] if getattr(format, "padded_bits", 0) else format.bit_widths
    return list(dict.fromkeys(format.scheme(bits, size) for bits in widths for size in GROUP_SIZES))


def specs_of(parts):
    return {suffix: TensorSpec.of(part) for suffix, part in parts.items()}


def random_part(spec, is_codes, generator):
    """Codes take any value. Other parts are scales near one: as floats, or as biased exponents."""
    dtype = DTYPES[spec.dtype]
    if dtype.is_floating_point:
        values = torch.randn(spec.shape, generator=generator)
        return (values if is_codes else values.mul(0.3).exp()).to(dtype)
    if not is_codes:  # signed bytes are zero points
        return torch.randint(*((-2, 2) if dtype == torch.int8 else (122, 128)), spec.shape, generator=generator).to(
            dtype
        )
    return torch.randint(256, (spec.nbytes,), generator=generator, dtype=torch.uint8).view(dtype).view(spec.shape)


def draw_matrix(data, format):
    """A scheme, a shape, the weight that was quantized (None for a format that m3q only reads), and the parts."""
    scheme = data.draw(st.sampled_from(schemes_of(format)), label="scheme")
    # At least 32 a side, so that the error of a random matrix is near its expectation.
    shape = tuple(-(-32 // unit) * unit * data.draw(st.integers(1, 3), label="blocks") for unit in format.block(scheme))
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 2**16), label="seed"))
    if not format.is_written:
        layout = scheme.layout(shape).items()
        parts = {key: random_part(it, key == format.suffixes[0], generator) for key, it in layout}
        return scheme, shape, None, parts | ({"weight_shape": torch.tensor(shape)} if "weight_shape" in parts else {})
    weight = (
        torch.randn(shape, generator=generator) * data.draw(st.sampled_from([0.01, 0.1, 3]), label="size")
    ).bfloat16()
    return scheme, shape, weight.float(), format.encode(format.round_to_nearest(weight, scheme))


def relative_error(found, expected):
    return (found.float() - expected.float()).norm() / expected.float().norm()


@each_format
@seeded
@given(data=st.data())
def test_parts_are_detected_from_their_specs_and_decode_within_the_widths_error(format, data):
    scheme, shape, weight, parts = draw_matrix(data, format)
    detected = next(each for each in TABLE if each.claims(specs_of(parts)))
    if isinstance(format, ScaledFp8 | ScaledIntegers):  # a byte does not show its code's width, nor a block its size
        detected = replace(detected, declared_schemes=(scheme,))
    if isinstance(format, AffinePackQuantized):  # nor do a few padded words
        detected = replace(detected, groups=({"num_bits": scheme.bits},))
    found = detected.scheme_of(shape, specs_of(parts))
    assert found == scheme
    decoded = found.format.decode(parts)
    assert decoded.shape == shape and decoded.isfinite().all() and decoded.any()
    if weight is not None:
        assert relative_error(decoded, weight) < max(2.5 * 2**-scheme.bits, FP8_ERROR)
        assert not any(detected.faults(parts, shape, scheme).values())
        assert not any(detected.part_fault(suffix, part, shape, scheme) for suffix, part in parts.items())


@each_format
@seeded
@given(data=st.data())
def test_layout_and_size_are_those_of_the_real_tensors(format, data):
    scheme, shape, _, parts = draw_matrix(data, format)
    assert scheme.layout(shape) == format.layout(shape, scheme, specs_of(parts)) == specs_of(parts)
    assert set(parts) <= set(format.suffixes)
    assert scheme.nbytes(shape) == sum(part.nbytes for part in parts.values())
    assert parts[format.suffixes[0]].nbytes * 8 >= shape[0] * shape[1] * scheme.bits


@each_format
@seeded
@given(data=st.data())
def test_shard_decodes_to_its_block_of_the_matrix(format, data):
    scheme, shape, _, parts = draw_matrix(data, format)

    def draw_span(size, unit):
        start = data.draw(st.integers(0, size // unit - 1), label="first block")
        return slice(start * unit, data.draw(st.integers(start + 1, size // unit), label="end block") * unit)

    rows, columns = map(draw_span, shape, format.block(scheme))
    shard = {suffix: format.shard(suffix, part, shape, rows, columns).contiguous() for suffix, part in parts.items()}
    expected = format.decode(parts)[rows, columns]
    assert specs_of(shard) == scheme.layout(tuple(expected.shape))
    assert torch.equal(format.decode(shard), expected)


@each_format
@seeded
@given(data=st.data())
def test_recoding_into_any_scheme_that_holds_it_keeps_the_values(format, data):
    source, shape, _, parts = draw_matrix(data, format)
    targets = [scheme for each in (*TABLE, format) for scheme in schemes_of(each) if each.holds(scheme, source)]
    assert source in targets
    target = data.draw(st.sampled_from(targets), label="target")
    recoded = {suffix: target.format.recode(suffix, parts, shape, target, source) for suffix in target.layout(shape)}
    assert specs_of(recoded) == target.layout(shape)
    assert relative_error(target.format.decode(recoded), format.decode(parts)) ** 2 <= target.format.recode_error


def test_formats_with_no_kernel_decode_without_reading_a_value(monkeypatch):
    """A CUDA graph cannot capture such a read. On the meta device it raises."""
    install(monkeypatch)
    schemes = [scheme for each in TABLE for scheme in schemes_of(each) if holder_type(scheme) is EncodedHolder]
    assert TOY.scheme() in schemes
    for scheme in schemes:
        layout = scheme.layout(shape := scheme.format.block(scheme)).items()
        parts = {suffix: torch.empty(spec.shape, dtype=DTYPES[spec.dtype], device="meta") for suffix, spec in layout}
        assert scheme.format.decode(parts).shape == shape


def spelled_suffixes(source):
    """The strings of a module that are a format's tensor suffix, or that have one after a dot."""
    suffixes = "|".join((WEIGHT_SUFFIXES | INPUT_SUFFIXES) - {"weight", "bias"})
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [text for text in constants if re.search(rf"^({suffixes})$|\.({suffixes})\b", str(text))]


def test_only_formats_and_kernels_spell_a_tensor_suffix():
    assert len(spelled_suffixes('parts["qzeros"], f"{module}.scales", "weight", "scales of any size"')) == 2
    root = Path(m3q.__file__).parent
    others = (path for path in root.rglob("*.py") if path.relative_to(root).parts[0] not in ("formats", "kernels"))
    assert not {path.name: found for path in others if (found := spelled_suffixes(path.read_text(encoding="utf-8")))}
