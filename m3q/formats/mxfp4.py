"""MXFP4: E2M1 codes, and a power-of-two scale for every 32 inputs."""

from collections.abc import Mapping

import torch

from m3q.configs.scheme import MXFP4, Scheme
from m3q.formats import e8m0, fp4
from m3q.formats.fp4 import Fp4Weight, Scaling
from m3q.formats.spec import Sampler, Shape, TensorSpec, has_dtype

SCALING = Scaling(
    MXFP4,
    global_scale=lambda weight: torch.ones((), device=weight.device),
    # A peak lands between 3.5 and 7, whichever is nearer the largest code.
    plain_bytes=lambda peaks: e8m0.exponent_bytes(peaks, round_up_from=1.75, lowered_by=2),
    values=e8m0.values,
    byte_range=e8m0.BYTE_RANGE,
    search_offsets=(0, -1, 1),
)


class Mxfp4:
    name = "MXFP4"

    def claims(self, parts: Mapping[str, TensorSpec]) -> bool:
        return has_dtype(parts, "weight_packed", "U8") and has_dtype(parts, "weight_scale", *e8m0.DTYPES)

    def scheme(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> Scheme:
        return MXFP4

    def layout(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        dtype = parts["weight_scale"].dtype if parts else "U8"
        return {
            "weight_packed": TensorSpec("U8", (shape[0], shape[-1] // 2)),
            "weight_scale": TensorSpec(dtype, (shape[0], shape[-1] // MXFP4.group_size)),
        }

    def encode(self, weight: Fp4Weight) -> dict[str, torch.Tensor]:
        return {"weight_packed": weight.packed, "weight_scale": weight.scale_bytes}

    def decode(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return fp4.decode(parts["weight_packed"], e8m0.values(parts["weight_scale"])).bfloat16()

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        scales = e8m0.values(sampler.runs("weight_scale", MXFP4.group_size))
        return fp4.decode(sampler.runs("weight_packed", 2), scales)

    def faults(self, parts: Mapping[str, torch.Tensor], shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        return {"weight_scale": e8m0.fault(parts["weight_scale"], fp4.LARGEST)}

    def round_inputs(self, inputs: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        groups = inputs.unflatten(-1, (-1, MXFP4.group_size))
        steps = e8m0.values(SCALING.plain_bytes(groups.abs().amax(-1, keepdim=True)))
        return fp4.nearest(groups / steps).mul_(steps).flatten(-2)
