"""NVFP4: E2M1 codes, an FP8 scale for every 16 inputs, and one global scale."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch

from m3q.formats import fp4
from m3q.formats.base import Parts, Sampler, Scheme, Shape, Specs, TensorSpec, has_dtype
from m3q.formats.faults import DAMAGED, F32_RANGE, NOT_FINITE, NOT_POSITIVE, ONLY_ZEROS, peak_fault, range_fault
from m3q.formats.fp4 import Fp4Format, Fp4Weight, Scaling

_GROUP_SIZE = 16
LARGEST_SCALE, SMALLEST_SCALE = 448.0, 2.0**-6  # the normal range of E4M3: Marlin reads smaller scales as zero
SMALLEST_PEAK = 1e-20  # keeps the global scale of a matrix of zeros, and its reciprocal, finite
# Above this range ordinary activations round to zero, as they do when a scale is taken for its reciprocal.
_INPUT_SCALE_RANGE = (1e-25, 100.0)
_NAN_BYTE = 0x7F  # of E4M3; every byte above it has the sign bit


def global_scale(values: torch.Tensor) -> torch.Tensor:
    """The one at which the largest value takes the largest code and the largest group scale."""
    peak = torch.linalg.vector_norm(values, torch.inf).float()
    return peak.clamp_min(SMALLEST_PEAK) / (fp4.LARGEST * LARGEST_SCALE)


def _plain_bytes(peaks: torch.Tensor) -> torch.Tensor:
    return (peaks / fp4.LARGEST).clamp_(SMALLEST_SCALE, LARGEST_SCALE).to(torch.float8_e4m3fn).view(torch.uint8)


SCALING = Scaling(
    _GROUP_SIZE,
    global_scale,
    _plain_bytes,
    values=lambda scale_bytes: scale_bytes.view(torch.float8_e4m3fn).float(),
    byte_range=(0x08, 0x7E),
    # Eight bytes double a scale. Five up puts the peak on the code 4, where the codes lie closer together.
    search_offsets=(0, -1, 1, 2, 3, 4, 5, 6),
)


@dataclass(frozen=True)
class Nvfp4(Fp4Format):
    """As compressed-tensors stores it, with the reciprocals of the global and input scales."""

    name, key = "NVFP4", "nvfp4"
    codes, global_scale, divides = "weight_packed", "weight_global_scale", True
    suffixes = (codes, "weight_scale", global_scale)
    input_scale_suffix = "input_global_scale"
    shared_suffixes = (global_scale, input_scale_suffix)
    group_size, scaling = _GROUP_SIZE, SCALING
    recode_error = 1e-5  # a reciprocal is not exact
    dialects = ("compressed-tensors",)
    compressed_tensors_name = "nvfp4-pack-quantized"

    def claims(self, specs: Specs) -> bool:
        return has_dtype(specs, self.codes, "U8")

    @property
    def scalar(self) -> TensorSpec:
        """As the dialect's own library writes one."""
        return TensorSpec("F32", (1,) if self.divides else ())

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        overall = found.get(self.global_scale)
        return {
            self.codes: TensorSpec("U8", (shape[0], shape[-1] // 2)),
            "weight_scale": TensorSpec("F8_E4M3", (shape[0], shape[-1] // _GROUP_SIZE)),
            self.global_scale: overall if overall and overall.is_f32_scalar else self.scalar,
        }

    def axes(self, suffix: str) -> tuple[int | None, int | None]:
        return (None, None) if suffix in self.shared_suffixes else (0, 1)

    def holds(self, scheme: Scheme, source: Scheme) -> bool:
        return isinstance(source.format, Nvfp4)

    def recode(self, suffix: str, parts: Parts, shape: Shape, scheme: Scheme, source: Scheme) -> torch.Tensor:
        assert isinstance(source.format, Nvfp4)
        part = parts[source.format.suffixes[self.suffixes.index(suffix)]]
        return self.translated(part, source.format) if suffix == self.global_scale else part

    def input_scale(self, peak: torch.Tensor) -> torch.Tensor:
        return self.translated(global_scale(peak), MODELOPT)

    def compressed_tensors_arguments(self, scheme: Scheme) -> dict[str, Any]:
        own = {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        return super().compressed_tensors_arguments(scheme) | own

    def translated(self, scale: torch.Tensor, dialect: "Nvfp4") -> torch.Tensor:
        """A scale that `dialect` holds, as this one does."""
        return (scale if dialect.divides == self.divides else 1 / scale).reshape(self.scalar.shape)

    def encode(self, weight: Fp4Weight) -> dict[str, torch.Tensor]:
        return {
            self.codes: weight.packed,
            "weight_scale": weight.scale_bytes.view(torch.float8_e4m3fn),
            self.global_scale: self.translated(weight.global_scale, MODELOPT),
        }

    def decode(self, parts: Parts) -> torch.Tensor:
        scales, overall = parts["weight_scale"].float(), parts[self.global_scale].reshape(-1, 1)
        return fp4.decode(parts[self.codes], scales / overall if self.divides else scales * overall).bfloat16()

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        return self.decode(
            {
                self.codes: sampler.runs(self.codes, 2),
                "weight_scale": sampler.runs("weight_scale", _GROUP_SIZE),
                self.global_scale: sampler.read(self.global_scale, [0] * len(sampler.spots), 1),
            }
        )

    def faults(self, parts: Parts, shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        overall = parts[self.global_scale]
        largest = parts["weight_scale"].view(torch.uint8).max()
        found = {"weight_scale": _group_fault(parts["weight_scale"], int(largest))}
        found[self.global_scale] = range_fault(overall, F32_RANGE)
        if not any(found.values()):
            scale = SCALING.values(largest).item() * MODELOPT.translated(overall, self).item()
            found[self.global_scale] = peak_fault(scale, fp4.LARGEST)
        if self.input_scale_suffix in parts:
            low, high = _INPUT_SCALE_RANGE
            usable = (1 / high, 1 / low) if self.divides else (low, high)
            found[self.input_scale_suffix] = range_fault(parts[self.input_scale_suffix], usable)
        return found

    def round_inputs(self, inputs: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        """With no stored scales, each token has a global scale of its own."""
        groups = inputs.unflatten(-1, (-1, _GROUP_SIZE))
        peaks = groups.abs().amax(-1, keepdim=True)
        if scales is None:
            overall = peaks.amax(-2, keepdim=True).clamp_(min=SMALLEST_PEAK) / (fp4.LARGEST * LARGEST_SCALE)
        else:  # FlashInfer, which vLLM prefers, gives all of a layer's experts the widest range among them
            overall = (1 / scales if self.divides else scales).max()
        # Unlike a weight's, a group's scale may be subnormal, or zero.
        steps = (peaks / fp4.LARGEST / overall).clamp_(max=LARGEST_SCALE).to(torch.float8_e4m3fn).float() * overall
        return fp4.nearest(groups / steps.where(steps > 0, 1.0)).mul_(steps).flatten(-2)


def _group_fault(scales: torch.Tensor, largest_byte: int) -> str | None:
    if largest_byte >= _NAN_BYTE:
        return NOT_FINITE if scales.float().isnan().any() else NOT_POSITIVE
    if not largest_byte:
        return ONLY_ZEROS
    if largest_byte < SCALING.byte_range[0]:
        return f"holds only scales below {SMALLEST_SCALE:g}, which Marlin reads as zero. {DAMAGED}"
    return None


@dataclass(frozen=True)
class ModelOptNvfp4(Nvfp4):
    name = "NVFP4 (ModelOpt)"
    codes, global_scale, divides = "weight", "weight_scale_2", False
    suffixes = (codes, "weight_scale", global_scale)
    input_scale_suffix = "input_scale"
    shared_suffixes = (global_scale, input_scale_suffix)
    dialects, compressed_tensors_name = ("modelopt",), ""
    modelopt_algorithms = MappingProxyType({"NVFP4": True, "W4A16_NVFP4": False})


MODELOPT = ModelOptNvfp4()
