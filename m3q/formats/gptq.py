"""GPTQ v1 packing, as auto-round writes it under `auto_round:auto_gptq`."""

from collections.abc import Mapping

import torch

from m3q.configs.scheme import WIDTHS, Scheme
from m3q.formats import bitstream, integer
from m3q.formats.integer import QuantizedWeight
from m3q.formats.spec import Shape, TensorSpec


def layout(shape: Shape, scheme: Scheme) -> dict[str, TensorSpec]:
    rows, columns = shape
    groups = columns // scheme.group_size
    return {
        "qweight": TensorSpec("I32", (columns * scheme.bits // 32, rows)),
        "qzeros": TensorSpec("I32", (groups, rows * scheme.bits // 32)),
        "scales": TensorSpec("F16", (groups, rows)),
    }


def encode(weight: QuantizedWeight) -> dict[str, torch.Tensor]:
    zero_point = 2 ** (weight.bits - 1)
    scales = weight.scales.T.contiguous()
    unsigned = weight.codes.view(torch.uint8) + zero_point  # wraps, as two's complement needs
    # Version 1 of the format stores each zero point less one.
    zeros = torch.full(scales.shape, zero_point - 1, dtype=torch.uint8, device=scales.device)
    return {
        "qweight": bitstream.pack(unsigned, weight.bits).T.contiguous(),
        "qzeros": bitstream.pack(zeros, weight.bits),
        "scales": scales,
    }


class Gptq:
    name = "GPTQ"

    def claims(self, parts: Mapping[str, TensorSpec]) -> bool:
        return bool({"qweight", "qzeros", "scales"} & parts.keys())

    def layout(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        return layout(shape, self.scheme(shape, parts))

    def scheme(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> Scheme:
        """The scheme that the headers imply. Damaged parts give one whose layout they fail to match."""
        words, groups = (
            parts[suffix].shape[0] if suffix in parts and parts[suffix].shape else 1 for suffix in ("qweight", "scales")
        )
        bits = min(WIDTHS, key=lambda width: abs(shape[-1] * width - words * 32))
        return Scheme(bits, max(shape[-1] // max(groups, 1), 1))

    def decode(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        scales = parts["scales"].T
        bits = parts["qzeros"].shape[1] * 32 // len(scales)
        codes = bitstream.unpack(parts["qweight"].T, bits).unflatten(-1, (scales.shape[1], -1))
        zero_points = bitstream.unpack(parts["qzeros"], bits).T.float() + 1
        return integer.decode((codes - zero_points.unsqueeze(-1)).flatten(-2), scales)
