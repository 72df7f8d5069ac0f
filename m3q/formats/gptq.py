"""GPTQ v1 packing, as auto-round writes it under `auto_round:auto_gptq`."""

from collections.abc import Mapping

import torch

from m3q.configs.scheme import Scheme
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


def symmetric_zeros(shape: Shape, scheme: Scheme, device: torch.device | None = None) -> torch.Tensor:
    """`qzeros` for the zero point 2^(bits - 1). Version 1 of the format stores each zero point less one."""
    zeros = torch.full((1, 32), 2 ** (scheme.bits - 1) - 1, dtype=torch.uint8, device=device)
    return bitstream.pack(zeros, scheme.bits).repeat(shape[1] // scheme.group_size, shape[0] // 32)


def keeps_input_order(g_idx: torch.Tensor, scheme: Scheme) -> bool:
    return torch.equal(g_idx, torch.arange(len(g_idx), dtype=g_idx.dtype, device=g_idx.device) // scheme.group_size)


def is_plain(parts: Mapping[str, torch.Tensor], shape: Shape, scheme: Scheme) -> bool:
    """Whether the codes and scales say it all: the zero points are symmetric, and the inputs in order."""
    is_symmetric = torch.equal(parts["qzeros"], symmetric_zeros(shape, scheme, parts["qzeros"].device))
    return is_symmetric and ("g_idx" not in parts or keeps_input_order(parts["g_idx"], scheme))


def encode(weight: QuantizedWeight) -> dict[str, torch.Tensor]:
    scheme = Scheme(weight.bits, weight.codes.shape[1] // weight.scales.shape[1])
    unsigned = weight.codes.view(torch.uint8) + 2 ** (weight.bits - 1)  # wraps, as two's complement needs
    return {
        "qweight": bitstream.pack(unsigned, weight.bits).T.contiguous(),
        "qzeros": symmetric_zeros(weight.codes.shape, scheme, unsigned.device),
        "scales": weight.scales.T.contiguous(),
    }


class Gptq:
    name = "GPTQ"

    def claims(self, parts: Mapping[str, TensorSpec]) -> bool:
        return bool({"qweight", "qzeros", "scales"} & parts.keys())

    def scheme(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> Scheme:
        return integer.implied_scheme(shape, parts.get("qweight"), parts.get("scales"), input_axis=0)

    def layout(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        group_index = {"g_idx": TensorSpec("I32", shape[1:])} if "g_idx" in parts else {}
        return layout(shape, self.scheme(shape, parts)) | group_index

    def decode(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        scales = parts["scales"].T
        bits = parts["qzeros"].shape[1] * 32 // len(scales)
        codes = bitstream.unpack(parts["qweight"].T, bits)
        zero_points = bitstream.unpack(parts["qzeros"], bits).T.float() + 1
        if "g_idx" in parts:  # each input names its group
            group = parts["g_idx"].clamp(0, scales.shape[1] - 1)
            return (codes - zero_points[:, group]) * scales[:, group]
        centred = codes.unflatten(-1, (scales.shape[1], -1)) - zero_points.unsqueeze(-1)
        return integer.decode(centred.flatten(-2), scales)
