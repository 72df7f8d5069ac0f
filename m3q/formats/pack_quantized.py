"""compressed-tensors' symmetric `pack-quantized`: GPTQ's words and scales, transposed, with no zero points."""

from dataclasses import dataclass
from typing import Any

import torch

from m3q.formats import bitstream, integer
from m3q.formats.base import ALL, Format, Parts, Sampler, Scheme, Shape, Specs, TensorSpec, has_dtype
from m3q.formats.faults import DAMAGED, group_fault
from m3q.formats.integer import IntegerFormat


@dataclass(frozen=True)
class PackQuantized(IntegerFormat):
    name = compressed_tensors_name = "pack-quantized"
    suffixes = ("weight_packed", "weight_scale", "weight_shape")
    unloaded_suffixes = ("weight_shape",)
    dialects = ("compressed-tensors",)

    def claims(self, specs: Specs) -> bool:
        return has_dtype(specs, "weight_packed", "I32")

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        rows, columns = shape
        dtype = found["weight_scale"].dtype if has_dtype(found, "weight_scale", "BF16", "F32") else "F16"
        return {
            "weight_packed": TensorSpec("I32", (rows, columns * scheme.bits // 32)),
            "weight_scale": TensorSpec(dtype, (rows, columns // scheme.group_size)),
            "weight_shape": TensorSpec("I64", (2,)),
        }

    def constant_part(self, shape: Shape, scheme: Scheme) -> torch.Tensor:
        return torch.tensor(shape)

    def shard(self, suffix: str, part: torch.Tensor, shape: Shape, rows: slice, columns: slice = ALL) -> torch.Tensor:
        if suffix == "weight_shape":
            return part.new_tensor([len(range(size)[span]) for size, span in zip(shape, (rows, columns), strict=True)])
        return super().shard(suffix, part, shape, rows, columns)

    def compressed_tensors_arguments(self, scheme: Scheme) -> dict[str, Any]:
        return super().compressed_tensors_arguments(scheme) | {"type": "int"}

    def for_inputs(self, kind: str, bits: int, group_size: int | None) -> Format | None:
        return self if (kind, bits, group_size) == ("int", 8, None) else None

    def decode(self, parts: Parts) -> torch.Tensor:
        bits = parts["weight_packed"].shape[1] * 32 // int(parts["weight_shape"][1])
        codes = bitstream.unpack(parts["weight_packed"], bits).float() - 2 ** (bits - 1)
        return integer.decode(codes, parts["weight_scale"])

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        starts = [(row * sampler.shape[1] + column) * scheme.bits // 32 for row, column in sampler.spots]
        codes = bitstream.unpack(sampler.read("weight_packed", starts, sampler.width * scheme.bits // 32), scheme.bits)
        scales = sampler.runs("weight_scale", scheme.group_size)[:, :1]
        return integer.decode(codes[:, : scheme.group_size].float() - 2 ** (scheme.bits - 1), scales)

    def faults(self, parts: Parts, shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        if tuple(parts["weight_shape"].tolist()) != shape:
            return {"weight_shape": f"disagrees with config.json. {DAMAGED}"}
        return {"weight_scale": group_fault(parts, "weight_scale", self.decode, 2 ** (scheme.bits - 1), is_signed=True)}

    def round_inputs(self, inputs: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        """To symmetric 8-bit integers, with a scale for each token."""
        steps = (inputs.abs().amax(-1, keepdim=True) / 127).clamp_(min=torch.finfo(torch.float32).tiny)
        return (inputs / steps).round_().mul_(steps)
