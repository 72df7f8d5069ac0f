"""MXFP8: FP8 weights with a power-of-two scale for every 32 inputs."""

from collections.abc import Mapping

import torch

from m3q.configs.scheme import MXFP8, Scheme
from m3q.formats import e8m0
from m3q.formats.spec import Shape, TensorSpec, has_dtype

# ModelOpt and compressed-tensors use the first name, MiniMax the second.
_SCALE_SUFFIXES = ("weight_scale", "weight_scale_inv")


def _scale_suffix(parts: Mapping[str, object]) -> str:
    return next((suffix for suffix in _SCALE_SUFFIXES if suffix in parts), _SCALE_SUFFIXES[0])


class Mxfp8:
    name = "MXFP8"

    def claims(self, parts: Mapping[str, TensorSpec]) -> bool:
        return has_dtype(parts, _scale_suffix(parts), *e8m0.DTYPES) and has_dtype(parts, "weight", "F8_E4M3")

    def scheme(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> Scheme:
        return MXFP8

    def layout(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        suffix = _scale_suffix(parts)
        exponents = TensorSpec(parts[suffix].dtype if parts else "U8", (shape[0], shape[-1] // MXFP8.group_size))
        return {"weight": TensorSpec("F8_E4M3", shape), suffix: exponents}

    def round_to_nearest(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        """Nothing is clipped, so weights that were MXFP8 before keep their values."""
        groups = weight.float().unflatten(-1, (-1, MXFP8.group_size))
        # E4M3 ends at 1.75 × 2^8.
        scales = e8m0.exponent_bytes(groups.abs().amax(-1), round_up_from=1.75 + 2**-23, lowered_by=8)
        codes = (groups / e8m0.values(scales).unsqueeze(-1)).to(torch.float8_e4m3fn)
        return {"weight": codes.flatten(-2), _SCALE_SUFFIXES[0]: scales}

    def decode(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        groups = parts["weight"].float().unflatten(-1, (-1, MXFP8.group_size))
        return (groups * e8m0.values(parts[_scale_suffix(parts)]).unsqueeze(-1)).flatten(-2).bfloat16()
