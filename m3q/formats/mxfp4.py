"""MXFP4: E2M1 codes, and a power-of-two scale for every 32 inputs."""

from dataclasses import dataclass
from typing import Any

import torch

from m3q.formats import e8m0, fp4
from m3q.formats.base import Format, Parts, Sampler, Scheme, Shape, Specs, TensorSpec, has_dtype
from m3q.formats.fp4 import Fp4Format, Fp4Weight, Scaling

_GROUP_SIZE = 32
SCALING = Scaling(
    _GROUP_SIZE,
    global_scale=lambda weight: torch.ones((), device=weight.device),
    # A peak lands between 3.5 and 7, whichever is nearer the largest code.
    plain_bytes=lambda peaks: e8m0.exponent_bytes(peaks, round_up_from=1.75, lowered_by=2),
    values=e8m0.values,
    byte_range=e8m0.BYTE_RANGE,
    search_offsets=(0, -1, 1),
)


@dataclass(frozen=True)
class Mxfp4(Fp4Format):
    name, key = "MXFP4", "mxfp4"
    suffixes = ("weight_packed", "weight_scale")
    group_size, scaling = _GROUP_SIZE, SCALING
    dialects, compressed_tensors_name = ("compressed-tensors",), "mxfp4-pack-quantized"

    def claims(self, specs: Specs) -> bool:
        return has_dtype(specs, self.suffixes[0], "U8") and has_dtype(specs, "weight_scale", *e8m0.DTYPES)

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        dtype = found["weight_scale"].dtype if found else "U8"
        return {
            self.suffixes[0]: TensorSpec("U8", (shape[0], shape[-1] // 2)),
            "weight_scale": TensorSpec(dtype, (shape[0], shape[-1] // _GROUP_SIZE)),
        }

    def encode(self, weight: Fp4Weight) -> dict[str, torch.Tensor]:
        return {self.suffixes[0]: weight.packed, "weight_scale": weight.scale_bytes}

    def decode(self, parts: Parts) -> torch.Tensor:
        return fp4.decode(parts[self.suffixes[0]], e8m0.values(parts["weight_scale"])).bfloat16()

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        scales = e8m0.values(sampler.runs("weight_scale", _GROUP_SIZE))
        return fp4.decode(sampler.runs(self.suffixes[0], 2), scales)

    def faults(self, parts: Parts, shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        return {"weight_scale": e8m0.fault(parts["weight_scale"], fp4.LARGEST)}

    def holds(self, scheme: Scheme, source: Scheme) -> bool:
        return isinstance(source.format, Mxfp4)

    def recode(self, suffix: str, parts: Parts, shape: Shape, scheme: Scheme, source: Scheme) -> torch.Tensor:
        part = parts[source.format.suffixes[self.suffixes.index(suffix)]]
        return part.view(torch.uint8)  # the scales may have come as F8_E8M0

    def compressed_tensors_arguments(self, scheme: Scheme) -> dict[str, Any]:
        return super().compressed_tensors_arguments(scheme) | {"scale_dtype": "torch.uint8"}

    def for_inputs(self, kind: str, bits: int, group_size: int | None) -> Format | None:
        return self if (kind, bits, group_size) == ("float", 4, _GROUP_SIZE) else None

    def round_inputs(self, inputs: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        groups = inputs.unflatten(-1, (-1, _GROUP_SIZE))
        steps = e8m0.values(SCALING.plain_bytes(groups.abs().amax(-1, keepdim=True)))
        return fp4.nearest(groups / steps).mul_(steps).flatten(-2)


@dataclass(frozen=True)
class QuarkMxfp4(Mxfp4):
    """The same bytes, as AMD's Quark names them."""

    name = "MXFP4 (Quark)"
    suffixes = ("weight", "weight_scale")
    dialects, compressed_tensors_name = ("quark",), ""

    def stock_scheme(self, scheme: Scheme) -> Scheme:
        return Mxfp4().scheme()
