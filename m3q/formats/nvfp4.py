"""NVFP4: E2M1 codes, an FP8 scale for every 16 inputs, and one global scale."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from m3q.formats.spec import Shape, TensorSpec, has_dtype

GROUP_SIZE = 16
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def decode_e2m1(packed: torch.Tensor) -> torch.Tensor:
    """U8 `[..., n / 2]` to F32 `[..., n]`. The even input is in the low nibble."""
    values = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], device=packed.device)
    return values[torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2).int()]


@dataclass(frozen=True)
class Nvfp4:
    name: str
    codes: str
    global_scale: str
    divides: bool

    def claims(self, parts: Mapping[str, TensorSpec]) -> bool:
        return has_dtype(parts, self.codes, "U8")

    def layout(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        vector = TensorSpec("F32", (1,))
        return {
            self.codes: TensorSpec("U8", (shape[0], shape[-1] // 2)),
            "weight_scale": TensorSpec("F8_E4M3", (shape[0], shape[-1] // GROUP_SIZE)),
            self.global_scale: vector if parts.get(self.global_scale) == vector else TensorSpec("F32", ()),
        }

    def decode(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        scales, overall = parts["weight_scale"].float(), parts[self.global_scale]
        scales = scales / overall if self.divides else scales * overall
        groups = decode_e2m1(parts[self.codes]).unflatten(-1, (-1, GROUP_SIZE))
        return (groups * scales.unsqueeze(-1)).flatten(-2).bfloat16()


COMPRESSED_TENSORS = Nvfp4("NVFP4", codes="weight_packed", global_scale="weight_global_scale", divides=True)
MODELOPT = Nvfp4("NVFP4 (ModelOpt)", codes="weight", global_scale="weight_scale_2", divides=False)
