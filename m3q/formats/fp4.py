"""What NVFP4 and MXFP4 share: E2M1 codes, two to a byte, with a one-byte scale for each group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

import torch

from m3q.formats.base import Format, Scheme, Shape, Specs
from m3q.formats.quantizer import FusedQuantizer, Quantizer

LARGEST = 6.0
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, LARGEST)
_EXPONENT_BITS = 0x7F800000


def spacing(values: torch.Tensor) -> torch.Tensor:
    """The distance between the two codes around each F32 value: 0.5 below 2, 1 below 4, then 2."""
    return values.abs().clamp_(1, 4).view(torch.int32).bitwise_and_(_EXPONENT_BITS).view(torch.float32).mul_(0.5)


def nearest(values: torch.Tensor) -> torch.Tensor:
    """The value of the nearest code. A tie goes to the even one, as in hardware."""
    step = spacing(values)
    return (values / step).round_().mul_(step).clamp_(-LARGEST, LARGEST)


def pack(values: torch.Tensor) -> torch.Tensor:
    """Code values `[..., n]` to U8 `[..., n / 2]`. The even input is in the low nibble."""
    size = values.abs()
    index = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4)  # the codes' three straight stretches
    nibbles = index.add_(values.signbit(), alpha=8).to(torch.uint8)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def decode(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """F32 weights, given each group's whole scale in F32."""
    signed = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], device=packed.device)
    pairs = torch.cartesian_prod(signed, signed).flip(1)
    groups = torch.nn.functional.embedding(packed.int(), pairs).view(*scales.shape, -1)
    return groups.mul_(scales.unsqueeze(-1)).flatten(-2)


@dataclass(frozen=True)
class Scaling:
    """How a format scales its codes. A group's scale is the value of its byte times the matrix's global scale."""

    group_size: int
    global_scale: Callable[[torch.Tensor], torch.Tensor]  # of a matrix, F32 []
    plain_bytes: Callable[[torch.Tensor], torch.Tensor]  # for groups with these peaks, in units of the global scale
    values: Callable[[torch.Tensor], torch.Tensor]  # of bytes, F32; they grow with the byte
    byte_range: tuple[int, int]
    search_offsets: tuple[int, ...]  # the bytes around the plain one that a tuner should try


@dataclass(frozen=True)
class Fp4Weight:
    packed: torch.Tensor  # U8 [out, in / 2]
    scale_bytes: torch.Tensor  # U8 [out, in / group size]
    global_scale: torch.Tensor
    scaling: Scaling

    def decode(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return decode(self.packed, self.scaling.values(self.scale_bytes) * self.global_scale).to(dtype)

    def split(self, rows: int) -> list["Fp4Weight"]:
        """Cut a stack of matrices into its members. They share the global scale, as vLLM needs of gate and up."""
        pieces = zip(self.packed.split(rows), self.scale_bytes.split(rows), strict=True)
        return [Fp4Weight(packed, scales, self.global_scale, self.scaling) for packed, scales in pieces]


def round_to_nearest(weight: torch.Tensor, scaling: Scaling) -> Fp4Weight:
    overall = scaling.global_scale(weight)
    groups = weight.float().unflatten(-1, (-1, scaling.group_size))
    scale_bytes = scaling.plain_bytes(groups.abs().amax(-1) / overall)
    codes = nearest(groups / (scaling.values(scale_bytes) * overall).unsqueeze(-1))
    return Fp4Weight(pack(codes.flatten(-2)), scale_bytes, overall, scaling)


class Fp4Quantizer(FusedQuantizer):
    is_fp4 = True

    def __init__(self, scaling: Scaling, weights: Sequence[torch.Tensor], kernels: ModuleType) -> None:
        self._scaling, self._global_scales = scaling, torch.stack([scaling.global_scale(each) for each in weights])
        super().__init__(scaling.group_size, torch.full_like(self._global_scales, 8.0), kernels)

    def scales(self, groups: torch.Tensor, importance: torch.Tensor, candidates: int) -> torch.Tensor:
        """One-byte scales are so few that every useful one is tried."""
        members = zip(groups, importance, self._global_scales, strict=True)
        return torch.stack([self._best_scales(*member) for member in members])

    def nearest(self, positions: torch.Tensor) -> torch.Tensor:
        return nearest(positions)

    def spacing(self, positions: torch.Tensor) -> torch.Tensor:
        return spacing(positions)

    def result(self, member: int, positions: torch.Tensor, scales: torch.Tensor) -> Fp4Weight:
        scaling, overall = self._scaling, self._global_scales[member]
        every_byte = torch.arange(scaling.byte_range[1] + 1, dtype=torch.uint8, device=scales.device)
        scale_bytes = torch.searchsorted(scaling.values(every_byte) * overall, scales).to(torch.uint8)
        return Fp4Weight(pack(nearest(positions)), scale_bytes, overall, scaling)

    def _best_scales(self, groups: torch.Tensor, importance: torch.Tensor, overall: torch.Tensor) -> torch.Tensor:
        scaling, candidates, errors = self._scaling, [], []
        plain = scaling.plain_bytes(groups.abs().amax(1) / overall).short()
        for offset in scaling.search_offsets:
            scales = scaling.values((plain + offset).clamp_(*scaling.byte_range).to(torch.uint8)) * overall
            misses = torch.addcmul(groups, nearest(groups / scales.unsqueeze(1)), scales.unsqueeze(1), value=-1)
            candidates.append(scales)
            errors.append(misses.square_().mul_(importance.unsqueeze(-1)).sum(1))
        return torch.stack(candidates).gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0]


class Fp4Format(Format):
    scaling: Scaling
    bit_widths = (4,)
    is_weight_only = False

    def scheme_of(self, shape: Shape, specs: Specs) -> Scheme:
        return self.scheme()

    def round_to_nearest(self, weight: torch.Tensor, scheme: Scheme, kernels: ModuleType | None = None) -> Fp4Weight:
        return (kernels.round_to_fp4 if kernels else round_to_nearest)(weight, self.scaling)

    def quantizer(self, schemes: Sequence[Scheme], weights: Sequence[torch.Tensor], kernels: ModuleType) -> Quantizer:
        return Fp4Quantizer(self.scaling, weights, kernels)
