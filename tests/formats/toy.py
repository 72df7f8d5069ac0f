"""A format that m3q does not have, written as a newcomer would: integers with one scale for each row."""

from dataclasses import dataclass

import torch

from m3q.formats import bitstream, table
from m3q.formats.base import Encoded, Format, TensorSpec
from m3q.formats.faults import group_fault
from m3q.models import index


@dataclass(frozen=True)
class RowScaled(Format):
    """Its codes have three axes, which vLLM could take for a stack of experts."""

    name, key = "row-scaled", "rows"
    suffixes = ("toy_codes", "toy_scales")
    bit_widths, group_size = (4, 8), 0

    def scheme_of(self, shape, specs):
        return self.scheme(specs["toy_codes"].shape[-1])

    def layout(self, shape, scheme, found):
        codes = TensorSpec("I32", (shape[0], shape[1] // 32, scheme.bits))
        return {"toy_codes": codes, "toy_scales": TensorSpec("F32", shape[:1])}

    def axes(self, suffix):
        return (0, 1) if suffix == "toy_codes" else (0, None)

    def round_to_nearest(self, weight, scheme, kernels=None):
        half = 2 ** (scheme.bits - 1)
        scales = weight.float().abs().amax(1) / (half - 1)
        codes = (weight / scales[:, None].clamp_min(1e-30)).round().add(half).to(torch.uint8)
        words = bitstream.pack(codes.unflatten(1, (-1, 32)), scheme.bits)
        return Encoded({"toy_codes": words, "toy_scales": scales}, tuple(weight.shape), self)

    def decode(self, parts):
        bits = parts["toy_codes"].shape[-1]
        codes = bitstream.unpack(parts["toy_codes"], bits).flatten(1).float() - 2 ** (bits - 1)
        return codes * parts["toy_scales"][:, None]

    def faults(self, parts, shape, scheme):
        return {"toy_scales": group_fault(parts, "toy_scales", self.decode, 2 ** (scheme.bits - 1), is_signed=False)}


TOY = RowScaled()


def install(patch):
    """Give it a row in the table. The index made its set of suffixes from the table when it was imported."""
    patch.setattr(table, "FORMATS", (TOY, *table.FORMATS))
    patch.setattr(index, "_SUFFIXES", index._SUFFIXES | set(TOY.suffixes))


def checkpoint(source, packed, scratch):
    """`packed` with its integer matrices in this format, at both widths, and `source` with the same values."""
    from tests import runs, tiny

    decoded, entries = tiny.read(source), {}

    def round_again(tensors):
        modules = sorted(name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight"))
        for module in modules:
            for suffix in ("qweight", "qzeros", "scales"):
                del tensors[f"{module}.{suffix}"]
            bits = 4 if any(f".experts.{number}." in module for number in (1, 2, 5)) else 8
            rounded = TOY.round_to_nearest(decoded[f"{module}.weight"], TOY.scheme(bits))
            tensors.update({f"{module}.{suffix}": part for suffix, part in TOY.encode(rounded).items()})
            decoded[f"{module}.weight"], entries[module] = rounded.decode(), {"bits": bits, "format": TOY.key}

    def declare(config):
        config["quantization_config"]["extra_config"] |= entries

    folder = runs.edited(packed, scratch / "toy", round_again, declare)
    return folder, runs.edited(source, scratch / "toy-decoded", lambda tensors: tensors.update(decoded))
