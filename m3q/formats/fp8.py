"""FP8 (E4M3) weights, in which MiniMax publishes its models: with a scale for each block, or as MXFP8."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType, ModuleType
from typing import Any

import torch

from m3q.formats import e8m0
from m3q.formats.base import Encoded, Format, Parts, Sampler, Scheme, Shape, Specs, TensorSpec, has_dtype
from m3q.formats.faults import group_fault

LARGEST = 448.0
_SMALLEST_INPUT_SCALE = 1 / (LARGEST * 512)  # vLLM's floor
_MX_GROUP_SIZE = 32


@dataclass(frozen=True)
class BlockFp8(Format):
    """One scale for each block of rows and columns, as in MiniMax M2."""

    block_rows: int = field(default=128, compare=False)
    block_columns: int = 128

    name = "block FP8"
    suffixes = ("weight", "weight_scale_inv")
    bit_widths = (8,)
    is_coarse = is_weight_only = False
    dialects = ("fp8",)

    def scheme(self, bits: float | None = None, group_size: int = 0) -> Scheme:
        return Scheme(self, 8, self.block_columns)

    def configured(self, section: Mapping[str, Any]) -> "BlockFp8":
        match section.get("weight_block_size"):
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return BlockFp8(rows, columns)
        return self

    def block(self, scheme: Scheme) -> tuple[int, int]:
        return self.block_rows, self.block_columns

    def for_inputs(self, kind: str, bits: int, group_size: int | None) -> Format | None:
        return BlockFp8(1, group_size or sys.maxsize) if (kind, bits) == ("float", 8) else None

    def claims(self, specs: Specs) -> bool:
        return has_dtype(specs, "weight", "F8_E4M3")

    def scheme_of(self, shape: Shape, specs: Specs) -> Scheme:
        return self.scheme()

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        blocks = (math.ceil(shape[0] / self.block_rows), math.ceil(shape[-1] / self.block_columns))
        scale_dtype = "BF16" if has_dtype(found, "weight_scale_inv", "BF16") else "F32"
        return {"weight": TensorSpec("F8_E4M3", shape), "weight_scale_inv": TensorSpec(scale_dtype, blocks)}

    def decode(self, parts: Parts) -> torch.Tensor:
        rows, columns = parts["weight"].shape
        # The last block may be partial, so the block size cannot be inferred from the shapes.
        scales = parts["weight_scale_inv"].float().repeat_interleave(self.block_columns, 1)[:, :columns]
        scales = scales.repeat_interleave(self.block_rows, 0)[:rows]
        return (parts["weight"].float() * scales).bfloat16()  # a product, despite the tensor's name

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        across = math.ceil(sampler.shape[1] / self.block_columns)
        blocks = [row // self.block_rows * across + column // self.block_columns for row, column in sampler.spots]
        return sampler.runs("weight")[:, : self.block_columns].float() * sampler.read("weight_scale_inv", blocks, 1)

    def faults(self, parts: Parts, shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        return {"weight_scale_inv": group_fault(parts, "weight_scale_inv", self.decode, LARGEST, is_signed=False)}

    def round_inputs(self, inputs: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        """Each token has a scale for each block's width of columns."""
        columns = inputs.shape[-1]
        size = min(self.block_columns, columns)
        groups = torch.nn.functional.pad(inputs, (0, -columns % size)).unflatten(-1, (-1, size))
        steps = (groups.abs().amax(-1, keepdim=True) / LARGEST).clamp_(min=_SMALLEST_INPUT_SCALE)
        codes = (groups / steps).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
        return codes.float().mul_(steps).flatten(-2)[..., :columns]


@dataclass(frozen=True)
class Mxfp8(Format):
    """A power-of-two scale for every 32 inputs."""

    scale_suffix: str = field(default="weight_scale", compare=False)

    name, key = "MXFP8", "mxfp8"
    suffixes = ("weight", "weight_scale", "weight_scale_inv")
    bit_widths, group_size = (8,), _MX_GROUP_SIZE
    is_coarse = is_weight_only = False
    always_rounds_inputs = True  # vLLM has only W8A8 for it
    dialects, compressed_tensors_name = ("compressed-tensors", "modelopt", "mxfp8"), "mxfp8-quantized"
    modelopt_algorithms = MappingProxyType({"MXFP8": False})

    def claims(self, specs: Specs) -> bool:
        return has_dtype(specs, self.scale_suffix, *e8m0.DTYPES) and has_dtype(specs, "weight", "F8_E4M3")

    def scheme_of(self, shape: Shape, specs: Specs) -> Scheme:
        return self.scheme()

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        suffix = self.scale_suffix
        exponents = TensorSpec(found[suffix].dtype if found else "U8", (shape[0], shape[-1] // _MX_GROUP_SIZE))
        return {"weight": TensorSpec("F8_E4M3", shape), suffix: exponents}

    def round_to_nearest(self, weight: torch.Tensor, scheme: Scheme, kernels: ModuleType | None = None) -> Encoded:
        """Nothing is clipped, so weights that were MXFP8 before keep their values."""
        groups = weight.float().unflatten(-1, (-1, _MX_GROUP_SIZE))
        # E4M3 ends at 1.75 × 2^8.
        scales = e8m0.exponent_bytes(groups.abs().amax(-1), round_up_from=1.75 + 2**-23, lowered_by=8)
        codes = (groups / e8m0.values(scales).unsqueeze(-1)).to(torch.float8_e4m3fn)
        return Encoded({"weight": codes.flatten(-2), self.scale_suffix: scales}, tuple(weight.shape), self)

    def decode(self, parts: Parts) -> torch.Tensor:
        groups = parts["weight"].float().unflatten(-1, (-1, _MX_GROUP_SIZE))
        return (groups * e8m0.values(parts[self.scale_suffix]).unsqueeze(-1)).flatten(-2).bfloat16()

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        scales = sampler.runs(self.scale_suffix, _MX_GROUP_SIZE)
        return self.decode({"weight": sampler.runs("weight"), self.scale_suffix: scales})

    def faults(self, parts: Parts, shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        return {self.scale_suffix: e8m0.fault(parts[self.scale_suffix], LARGEST)}

    def recode(self, suffix: str, parts: Parts, shape: Shape, scheme: Scheme, source: Scheme) -> torch.Tensor:
        assert isinstance(source.format, Mxfp8)
        return parts[suffix] if suffix == "weight" else parts[source.format.scale_suffix].view(torch.uint8)

    def compressed_tensors_arguments(self, scheme: Scheme) -> dict[str, Any]:
        return super().compressed_tensors_arguments(scheme) | {"scale_dtype": "torch.uint8"}

    def for_inputs(self, kind: str, bits: int, group_size: int | None) -> Format | None:
        return self if (kind, bits, group_size) == ("float", 8, _MX_GROUP_SIZE) else None

    def round_inputs(self, inputs: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        return self.round_to_nearest(inputs, self.scheme()).decode()  # BF16 holds these values exactly
