"""Symmetric integer weights: codes from -2^(b-1) to 2^(b-1)-1, and one signed F16 scale for each group."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch

from m3q.configs.plan import BIT_WIDTHS, INTEGER_BIT_WIDTHS
from m3q.formats import bitstream
from m3q.formats.base import SAMPLED_ROWS, WHOLE_ROW, Format, Parts, Scheme, Shape, Specs
from m3q.formats.quantizer import FusedQuantizer, Quantizer

# auto-round's floor. It keeps a group of zeros from dividing by zero.
SMALLEST_SCALE = 1e-5
LARGEST_SCALE = torch.finfo(torch.float16).max
_CANDIDATES_FOR_COSTS = 8


@dataclass(frozen=True)
class QuantizedWeight:
    codes: torch.Tensor  # I8 [out, in]
    scales: torch.Tensor  # F16 [out, in / group size]
    bits: int

    def decode(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return decode(self.codes, self.scales).to(dtype)

    def split(self, rows: int) -> list["QuantizedWeight"]:
        """Cut a stack of matrices, such as gate above up, into its members."""
        pieces = zip(self.codes.split(rows), self.scales.split(rows), strict=True)
        return [QuantizedWeight(codes, scales, self.bits) for codes, scales in pieces]


def decode(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    groups = codes.unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales.float().unsqueeze(-1)).flatten(-2)


def describe(scheme: Scheme) -> str:
    groups = "with a scale for each row" if scheme.group_size == WHOLE_ROW else f"in groups of {scheme.group_size}"
    return f"{scheme.format.name}, {scheme.bits} bits {groups}"


def group_size_of(columns: int, groups: int) -> int:
    """A count that does not divide the columns gives a size whose layout the scales fail to match."""
    return columns // (groups if groups and not columns % groups else 1)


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


def nearest_codes(positions: torch.Tensor, half: torch.Tensor) -> torch.Tensor:
    """`half` is 2^(bits - 1), shaped to broadcast."""
    return positions.round().clamp_min_(-half).clamp_max_(half - 1)


def half_ranges(bits: Sequence[int], device: torch.device) -> torch.Tensor:
    return torch.tensor([2.0 ** (width - 1) for width in bits], device=device)


def best_scales(
    groups: torch.Tensor, importance: torch.Tensor, half: torch.Tensor, candidates: int, kernels: ModuleType
) -> torch.Tensor:
    """Search for scales that clip a group's largest weights, which buys a finer step for all the others."""
    # Narrow widths gain from deeper clipping. Above one, the side of the grid that lacks the last code is clipped less.
    widest, narrowest = 1.1, 1 - 0.85 * half.rsqrt()[:, None]
    ratios = widest + (narrowest - widest) * torch.linspace(0, 1, candidates, device=half.device)
    return kernels.search_scales(groups, importance, half, ratios)


class IntegerQuantizer(FusedQuantizer):
    """Each matrix may have its own bit width."""

    is_fp4 = False

    def __init__(self, schemes: Sequence[Scheme], device: torch.device, kernels: ModuleType) -> None:
        self._bits = [scheme.bits for scheme in schemes]
        super().__init__(schemes[0].group_size, half_ranges(self._bits, device), kernels)

    def scales(self, groups: torch.Tensor, importance: torch.Tensor, candidates: int) -> torch.Tensor:
        scales = best_scales(groups, importance, self.half, candidates, self.kernels)
        # Feedback widens the spread of what is rounded, most at the narrowest widths.
        return storable(scales * (1 + 0.16 / self.half).view(-1, 1, 1))

    def nearest(self, positions: torch.Tensor) -> torch.Tensor:
        return nearest_codes(positions, self.half.view(-1, 1, 1))

    def spacing(self, positions: torch.Tensor) -> torch.Tensor:
        return positions.new_ones(())

    def result(self, member: int, positions: torch.Tensor, scales: torch.Tensor) -> QuantizedWeight:
        half = 2 ** (self._bits[member] - 1)
        codes = positions.round().clamp_(-half, half - 1).to(torch.int8)
        return QuantizedWeight(codes, storable(scales).half(), self._bits[member])


class IntegerFormat(Format):
    """What the packings of these integers share. They hold the same words and scales, one the other's transpose."""

    bit_widths = BIT_WIDTHS
    dense_bit_widths = INTEGER_BIT_WIDTHS  # of a matrix that is not a routed expert's
    is_transposed = False  # whether its parts are [in, out]
    is_source = False  # no model is published so, and its original is better to start from

    def describe(self, scheme: Scheme) -> str:
        return describe(scheme)

    def scheme_of(self, shape: Shape, specs: Specs) -> Scheme:
        found = (specs.get(suffix) for suffix in self.suffixes[:2])
        words, groups = (spec.shape[0 if self.is_transposed else -1] if spec and spec.shape else 1 for spec in found)
        bits = min(self.dense_bit_widths, key=lambda width: abs(shape[-1] * width - words * 32))
        return Scheme(self, bits, group_size_of(shape[-1], groups))

    def words(self, parts: Parts) -> torch.Tensor:
        """I32 `[out, in * bits / 32]`: a bit stream along each row, of the codes plus 2^(bits - 1)."""
        return parts[self.suffixes[0]].T if self.is_transposed else parts[self.suffixes[0]]

    def group_scales(self, parts: Parts) -> torch.Tensor:
        """`[out, groups]`."""
        return parts[self.suffixes[1]].T if self.is_transposed else parts[self.suffixes[1]]

    @abstractmethod
    def constant_part(self, shape: Shape, scheme: Scheme) -> torch.Tensor:
        """The third part, which depends on no value."""

    def common_scheme(self, schemes: Sequence[Scheme]) -> Scheme:
        return Scheme(self, max(each.bits for each in schemes), math.gcd(*(each.group_size for each in schemes)))

    def holds(self, scheme: Scheme, source: Scheme) -> bool:
        is_finer = scheme.bits >= source.bits and not source.group_size % scheme.group_size
        return isinstance(source.format, IntegerFormat) and is_finer

    def recode(self, suffix: str, parts: Parts, shape: Shape, scheme: Scheme, source: Scheme) -> torch.Tensor:
        assert isinstance(source.format, IntegerFormat)
        if suffix == self.suffixes[0]:
            part = source.format.words(parts)
            if scheme.bits != source.bits:
                offset = 2 ** (scheme.bits - 1) - 2 ** (source.bits - 1)
                part = bitstream.pack(bitstream.unpack(part, source.bits) + offset, scheme.bits)
        elif suffix == self.suffixes[1]:
            part, repeats = source.format.group_scales(parts), source.group_size // scheme.group_size
            part = part.repeat_interleave(repeats, dim=1) if repeats > 1 else part
        else:
            return self.constant_part(shape, scheme)
        return part.T if self.is_transposed else part

    def round_to_nearest(
        self, weight: torch.Tensor, scheme: Scheme, kernels: ModuleType | None = None
    ) -> QuantizedWeight:
        return round_to_nearest(weight, scheme)

    def quantizer(self, schemes: Sequence[Scheme], weights: Sequence[torch.Tensor], kernels: ModuleType) -> Quantizer:
        return IntegerQuantizer(schemes, weights[0].device, kernels)

    def round_at_scales(self, weight: torch.Tensor, scales: torch.Tensor, scheme: Scheme) -> QuantizedWeight:
        return round_at_scales(weight, scales, scheme.bits)

    def encode(self, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        shape = tuple(weight.codes.shape)
        scheme = Scheme(self, weight.bits, shape[1] // weight.scales.shape[1])
        unsigned = weight.codes.view(torch.uint8) + 2 ** (weight.bits - 1)  # wraps, as two's complement needs
        parts = [
            part.T if self.is_transposed else part for part in (bitstream.pack(unsigned, weight.bits), weight.scales)
        ]
        parts.append(self.constant_part(shape, scheme))
        return {suffix: part.contiguous() for suffix, part in zip(self.suffixes, parts, strict=False)}

    def expected_errors(
        self,
        weight: torch.Tensor,
        sensitivity: torch.Tensor,
        kernels: ModuleType,
        bit_widths: Sequence[int] = BIT_WIDTHS,
    ) -> torch.Tensor:
        """A group's noise grows with its peak. A sample of rows gives the factor for each width."""
        groups = weight.unflatten(1, (sensitivity.shape[1], -1))
        peaks = signed_peak(groups).float()
        stride = max(len(weight) // SAMPLED_ROWS, 1)
        sample = groups[::stride] / storable(peaks[::stride]).unsqueeze(-1)
        sample = sample.permute(1, 2, 0).expand(len(bit_widths), -1, -1, -1).contiguous()
        half, even = half_ranges(bit_widths, weight.device), torch.ones(sample.shape[:3], device=weight.device)
        scales = best_scales(sample, even, half, _CANDIDATES_FOR_COSTS, kernels).unsqueeze(2)
        errors = sample - nearest_codes(sample / scales, half.view(-1, 1, 1, 1)) * scales
        return errors.square().mean((1, 2, 3)) * (sensitivity * peaks.square()).sum()
