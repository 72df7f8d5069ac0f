"""compressed-tensors' symmetric `pack-quantized`: GPTQ's words and scales, transposed, with no zero points."""

from collections.abc import Mapping

import torch

from m3q.configs.scheme import Scheme
from m3q.formats import bitstream, integer
from m3q.formats.scales import DAMAGED, group_fault
from m3q.formats.spec import Sampler, Shape, TensorSpec, has_dtype

SHAPE_SPEC = TensorSpec("I64", (2,))


def layout(shape: Shape, scheme: Scheme, scale_dtype: str = "F16") -> dict[str, TensorSpec]:
    rows, columns = shape
    return {
        "weight_packed": TensorSpec("I32", (rows, columns * scheme.bits // 32)),
        "weight_scale": TensorSpec(scale_dtype, (rows, columns // scheme.group_size)),
        "weight_shape": SHAPE_SPEC,
    }


class PackQuantized:
    name = "pack-quantized"

    def claims(self, parts: Mapping[str, TensorSpec]) -> bool:
        return has_dtype(parts, "weight_packed", "I32")

    def scheme(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> Scheme:
        return integer.implied_scheme(shape, parts.get("weight_packed"), parts.get("weight_scale"), input_axis=-1)

    def layout(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        dtype = parts["weight_scale"].dtype if has_dtype(parts, "weight_scale", "BF16", "F32") else "F16"
        return layout(shape, self.scheme(shape, parts), dtype)

    def decode(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        bits = parts["weight_packed"].shape[1] * 32 // int(parts["weight_shape"][1])
        codes = bitstream.unpack(parts["weight_packed"], bits).float() - 2 ** (bits - 1)
        return integer.decode(codes, parts["weight_scale"])

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        starts = [(row * sampler.shape[1] + column) * scheme.bits // 32 for row, column in sampler.spots]
        codes = bitstream.unpack(sampler.read("weight_packed", starts, sampler.width * scheme.bits // 32), scheme.bits)
        scales = sampler.runs("weight_scale", scheme.group_size)[:, :1]
        return integer.decode(codes[:, : scheme.group_size].float() - 2 ** (scheme.bits - 1), scales)

    def faults(self, parts: Mapping[str, torch.Tensor], shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        if tuple(parts["weight_shape"].tolist()) != shape:
            return {"weight_shape": f"disagrees with config.json. {DAMAGED}"}
        return {"weight_scale": group_fault(parts, "weight_scale", self.decode, 2 ** (scheme.bits - 1), is_signed=True)}

    def round_inputs(self, inputs: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        """To symmetric 8-bit integers, with a scale for each token."""
        steps = (inputs.abs().amax(-1, keepdim=True) / 127).clamp_(min=torch.finfo(torch.float32).tiny)
        return (inputs / steps).round_().mul_(steps)
