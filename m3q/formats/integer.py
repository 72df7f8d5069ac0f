"""Symmetric integer weights: codes from -2^(b-1) to 2^(b-1)-1, and one signed F16 scale for each group."""

from dataclasses import dataclass

import torch

from m3q.configs.scheme import WIDTHS, Scheme
from m3q.formats.spec import Shape, TensorSpec

# auto-round's floor. It keeps a group of zeros from dividing by zero.
SMALLEST_SCALE = 1e-5
LARGEST_SCALE = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class QuantizedWeight:
    codes: torch.Tensor  # I8 [out, in]
    scales: torch.Tensor  # F16 [out, in / group size]
    bits: int

    def decode(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return decode(self.codes, self.scales).to(dtype)

    def split(self, rows: int | list[int]) -> list["QuantizedWeight"]:
        """Cut a stack of matrices, such as gate above up, into its members."""
        pieces = zip(self.codes.split(rows), self.scales.split(rows), strict=True)
        return [QuantizedWeight(codes, scales, self.bits) for codes, scales in pieces]


def decode(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    groups = codes.unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales.float().unsqueeze(-1)).flatten(-2)


def implied_scheme(shape: Shape, words: TensorSpec | None, scales: TensorSpec | None, input_axis: int) -> Scheme:
    """The scheme nearest to what packed words and scales of these shapes would hold."""
    word_count, groups = (spec.shape[input_axis] if spec and spec.shape else 1 for spec in (words, scales))
    bits = min(WIDTHS, key=lambda width: abs(shape[-1] * width - word_count * 32))
    groups = groups if groups and not shape[-1] % groups else 1
    return Scheme(bits, shape[-1] // groups)


def storable(scales: torch.Tensor) -> torch.Tensor:
    """The nearest scales that F16 holds and that are safe to divide by, in F32."""
    magnitude = scales.abs().clamp(SMALLEST_SCALE, LARGEST_SCALE).half().float()
    return torch.where(scales < 0, -magnitude, magnitude)


def signed_peak(groups: torch.Tensor) -> torch.Tensor:
    """Each group's value of largest magnitude."""
    low, high = groups.amin(-1), groups.amax(-1)
    return torch.where(-low > high, low, high)


def round_at_scales(weight: torch.Tensor, scales: torch.Tensor, bits: int) -> QuantizedWeight:
    half, scales = 2 ** (bits - 1), storable(scales.float())
    groups = weight.float().unflatten(-1, (scales.shape[-1], -1))
    codes = (groups / scales.unsqueeze(-1)).round_().clamp_(-half, half - 1)
    return QuantizedWeight(codes.flatten(-2).to(torch.int8), scales.half(), bits)


def round_to_nearest(weight: torch.Tensor, scheme: Scheme) -> QuantizedWeight:
    """Plain rounding. The lowest code has no positive twin, so the scale's sign puts the peak on it."""
    peaks = signed_peak(weight.unflatten(-1, (-1, scheme.group_size))).float()
    return round_at_scales(weight, peaks / -(2 ** (scheme.bits - 1)), scheme.bits)
