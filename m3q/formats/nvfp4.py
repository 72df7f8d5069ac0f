"""NVFP4: E2M1 codes, an FP8 scale for every 16 inputs, and one global scale."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from m3q.configs.scheme import NVFP4, Scheme
from m3q.formats import fp4
from m3q.formats.fp4 import Fp4Weight, Scaling
from m3q.formats.scales import DAMAGED, F32_RANGE, NOT_FINITE, NOT_POSITIVE, ONLY_ZEROS, peak_fault, range_fault
from m3q.formats.spec import Sampler, Shape, TensorSpec, has_dtype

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
    NVFP4,
    global_scale,
    _plain_bytes,
    values=lambda scale_bytes: scale_bytes.view(torch.float8_e4m3fn).float(),
    byte_range=(0x08, 0x7E),
    # Eight bytes double a scale. Five up puts the peak on the code 4, where the codes lie closer together.
    search_offsets=(0, -1, 1, 2, 3, 4, 5, 6),
)


@dataclass(frozen=True)
class Nvfp4:
    """The two dialects differ in their names, and in which of a global scale and its reciprocal they store."""

    name: str
    codes: str
    global_scale: str
    input_scale: str
    divides: bool

    def claims(self, parts: Mapping[str, TensorSpec]) -> bool:
        return has_dtype(parts, self.codes, "U8")

    def scheme(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> Scheme:
        return NVFP4

    @property
    def scalar(self) -> TensorSpec:
        """As the dialect's own library writes one."""
        return TensorSpec("F32", (1,) if self.divides else ())

    def layout(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        found = parts.get(self.global_scale)
        return {
            self.codes: TensorSpec("U8", (shape[0], shape[-1] // 2)),
            "weight_scale": TensorSpec("F8_E4M3", (shape[0], shape[-1] // NVFP4.group_size)),
            self.global_scale: found if found and found.is_f32_scalar else self.scalar,
        }

    def stored(self, scale: torch.Tensor) -> torch.Tensor:
        """A global or input scale as this dialect holds it."""
        return self.translated(scale, MODELOPT)

    def translated(self, scale: torch.Tensor, dialect: "Nvfp4") -> torch.Tensor:
        """A scale that `dialect` holds, as this one does."""
        return (scale if dialect.divides == self.divides else 1 / scale).reshape(self.scalar.shape)

    def encode(self, weight: Fp4Weight) -> dict[str, torch.Tensor]:
        return {
            self.codes: weight.packed,
            "weight_scale": weight.scale_bytes.view(torch.float8_e4m3fn),
            self.global_scale: self.stored(weight.global_scale),
        }

    def decode(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        scales, overall = parts["weight_scale"].float(), parts[self.global_scale].reshape(-1, 1)
        return fp4.decode(parts[self.codes], scales / overall if self.divides else scales * overall).bfloat16()

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        return self.decode(
            {
                self.codes: sampler.runs(self.codes, 2),
                "weight_scale": sampler.runs("weight_scale", NVFP4.group_size),
                self.global_scale: sampler.read(self.global_scale, [0] * len(sampler.spots), 1),
            }
        )

    def faults(self, parts: Mapping[str, torch.Tensor], shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        overall = parts[self.global_scale]
        largest = parts["weight_scale"].view(torch.uint8).max()
        found = {"weight_scale": _group_fault(parts["weight_scale"], int(largest))}
        found[self.global_scale] = range_fault(overall, F32_RANGE)
        if not any(found.values()):
            scale = SCALING.values(largest).item() * MODELOPT.translated(overall, self).item()
            found[self.global_scale] = peak_fault(scale, fp4.LARGEST)
        if self.input_scale in parts:
            low, high = _INPUT_SCALE_RANGE
            usable = (1 / high, 1 / low) if self.divides else (low, high)
            found[self.input_scale] = range_fault(parts[self.input_scale], usable)
        return found

    def round_inputs(self, inputs: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        """With no stored scales, each token has a global scale of its own."""
        groups = inputs.unflatten(-1, (-1, NVFP4.group_size))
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


COMPRESSED_TENSORS = Nvfp4("NVFP4", "weight_packed", "weight_global_scale", "input_global_scale", divides=True)
MODELOPT = Nvfp4("NVFP4 (ModelOpt)", "weight", "weight_scale_2", "input_scale", divides=False)
