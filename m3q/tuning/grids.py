"""The values that a batch of matrices may take. This is all that the tuner knows of a number format."""

from collections.abc import Sequence
from types import ModuleType

import torch

from m3q.configs.scheme import Scheme
from m3q.formats import fp4, integer
from m3q.formats.fp4 import Fp4Weight, Scaling
from m3q.formats.integer import QuantizedWeight
from m3q.formats.table import fp4_scaling
from m3q.tuning.rounding import half_ranges, nearest_codes
from m3q.tuning.scales import best_fp4_scales, best_scales

Rounded = QuantizedWeight | Fp4Weight


class IntegerGrid:
    """Each matrix may have its own width."""

    is_fp4 = False

    def __init__(self, schemes: Sequence[Scheme], device: torch.device) -> None:
        self.bits, self.group_size = tuple(scheme.bits for scheme in schemes), schemes[0].group_size
        self.half = half_ranges(self.bits, device)

    def nearest(self, positions: torch.Tensor) -> torch.Tensor:
        return nearest_codes(positions, self.half.view(-1, 1, 1))

    def spacing(self, positions: torch.Tensor) -> torch.Tensor:
        return positions.new_ones(())

    def scales(
        self, groups: torch.Tensor, importance: torch.Tensor, candidates: int, kernels: ModuleType
    ) -> torch.Tensor:
        scales = best_scales(groups, importance, self.half, candidates, kernels)
        # Feedback widens the spread of what is rounded, most at the narrowest widths.
        return integer.storable(scales * (1 + 0.16 / self.half).view(-1, 1, 1))

    def result(self, member: int, positions: torch.Tensor, scales: torch.Tensor) -> Rounded:
        half = 2 ** (self.bits[member] - 1)
        codes = positions.round().clamp_(-half, half - 1).to(torch.int8)
        return QuantizedWeight(codes, integer.storable(scales).half(), self.bits[member])


class Fp4Grid:
    is_fp4 = True

    def __init__(self, scaling: Scaling, weights: Sequence[torch.Tensor]) -> None:
        self.scaling, self.group_size = scaling, scaling.scheme.group_size
        self.global_scales = torch.stack([scaling.global_scale(weight) for weight in weights])
        self.half = torch.full_like(self.global_scales, 8.0)  # it bounds the codes, for descent's fixed point

    def nearest(self, positions: torch.Tensor) -> torch.Tensor:
        return fp4.nearest(positions)

    def spacing(self, positions: torch.Tensor) -> torch.Tensor:
        return fp4.spacing(positions)

    def scales(
        self, groups: torch.Tensor, importance: torch.Tensor, candidates: int, kernels: ModuleType
    ) -> torch.Tensor:
        """One-byte scales are so few that every useful one is tried."""
        members = zip(groups, importance, self.global_scales, strict=True)
        return torch.stack([best_fp4_scales(*member, self.scaling) for member in members])

    def result(self, member: int, positions: torch.Tensor, scales: torch.Tensor) -> Rounded:
        overall = self.global_scales[member]
        every_byte = torch.arange(self.scaling.byte_range[1] + 1, dtype=torch.uint8, device=scales.device)
        scale_bytes = torch.searchsorted(self.scaling.values(every_byte) * overall, scales).to(torch.uint8)
        return Fp4Weight(fp4.pack(fp4.nearest(positions)), scale_bytes, overall, self.scaling)


Grid = IntegerGrid | Fp4Grid


def grid_for(schemes: Sequence[Scheme], weights: Sequence[torch.Tensor]) -> Grid:
    scaling = fp4_scaling(schemes[0])
    return Fp4Grid(scaling, weights) if scaling else IntegerGrid(schemes, weights[0].device)


def round_to_nearest(weight: torch.Tensor, scheme: Scheme, kernels: ModuleType) -> Rounded:
    scaling = fp4_scaling(scheme)
    return kernels.round_to_fp4(weight, scaling) if scaling else integer.round_to_nearest(weight, scheme)
