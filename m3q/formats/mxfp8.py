"""MXFP8: FP8 weights with a power-of-two scale for every 32 inputs."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from m3q.configs.scheme import MXFP8, Scheme
from m3q.formats import block_fp8, e8m0
from m3q.formats.spec import Sampler, Shape, TensorSpec, has_dtype

# ModelOpt and compressed-tensors use the first name, MiniMax the second.
SCALE_SUFFIXES = ("weight_scale", "weight_scale_inv")


@dataclass(frozen=True)
class Mxfp8:
    scale_suffix: str = SCALE_SUFFIXES[0]
    name = "MXFP8"

    def claims(self, parts: Mapping[str, TensorSpec]) -> bool:
        return has_dtype(parts, self.scale_suffix, *e8m0.DTYPES) and has_dtype(parts, "weight", "F8_E4M3")

    def scheme(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> Scheme:
        return MXFP8

    def layout(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        suffix = self.scale_suffix
        exponents = TensorSpec(parts[suffix].dtype if parts else "U8", (shape[0], shape[-1] // MXFP8.group_size))
        return {"weight": TensorSpec("F8_E4M3", shape), suffix: exponents}

    def round_to_nearest(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        """Nothing is clipped, so weights that were MXFP8 before keep their values."""
        groups = weight.float().unflatten(-1, (-1, MXFP8.group_size))
        # E4M3 ends at 1.75 × 2^8.
        scales = e8m0.exponent_bytes(groups.abs().amax(-1), round_up_from=1.75 + 2**-23, lowered_by=8)
        codes = (groups / e8m0.values(scales).unsqueeze(-1)).to(torch.float8_e4m3fn)
        return {"weight": codes.flatten(-2), self.scale_suffix: scales}

    def decode(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        groups = parts["weight"].float().unflatten(-1, (-1, MXFP8.group_size))
        return (groups * e8m0.values(parts[self.scale_suffix]).unsqueeze(-1)).flatten(-2).bfloat16()

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        scales = sampler.runs(self.scale_suffix, MXFP8.group_size)
        return self.decode({"weight": sampler.runs("weight"), self.scale_suffix: scales})

    def faults(self, parts: Mapping[str, torch.Tensor], shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        return {self.scale_suffix: e8m0.fault(parts[self.scale_suffix], block_fp8.LARGEST)}

    def round_inputs(self, inputs: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        return self.decode(self.round_to_nearest(inputs)).float()  # BF16 holds these values exactly
