"""MXFP8: FP8 weights with a power-of-two scale for every 32 inputs."""

from collections.abc import Mapping

import torch

from m3q.formats.spec import Shape, TensorSpec, has_dtype

GROUP_SIZE = 32
# MiniMax uses the first name, ModelOpt the second.
_SCALE_SUFFIXES = ("weight_scale_inv", "weight_scale")
_SCALE_DTYPES = ("U8", "F8_E8M0")


def _scale_suffix(parts: Mapping[str, object]) -> str:
    return next(suffix for suffix in _SCALE_SUFFIXES if suffix in parts)


class Mxfp8:
    name = "MXFP8"

    def claims(self, parts: Mapping[str, TensorSpec]) -> bool:
        has_exponents = any(has_dtype(parts, suffix, *_SCALE_DTYPES) for suffix in _SCALE_SUFFIXES)
        return has_exponents and has_dtype(parts, "weight", "F8_E4M3")

    def layout(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        suffix = _scale_suffix(parts)
        exponents = TensorSpec(parts[suffix].dtype, (shape[0], shape[-1] // GROUP_SIZE))
        return {"weight": TensorSpec("F8_E4M3", shape), suffix: exponents}

    def decode(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        scales = parts[_scale_suffix(parts)].view(torch.float8_e8m0fnu).float()  # 2^(byte - 127)
        groups = parts["weight"].float().unflatten(-1, (-1, GROUP_SIZE))
        return (groups * scales.unsqueeze(-1)).flatten(-2).bfloat16()
