"""A batch of matrices on their way to integer codes. Each may have its own width."""

from dataclasses import dataclass

import torch

from m3q.formats import integer
from m3q.formats.integer import QuantizedWeight

# Descent keeps positions as I16, with 2^(bits - 1) codes at this value. Its step is bound by memory traffic,
# and F32 would add half to that.
FIXED_POINT_HALF = 2**14


def nearest_codes(positions: torch.Tensor, half: torch.Tensor) -> torch.Tensor:
    """`half` is 2^(bits - 1), shaped to broadcast."""
    return positions.round().clamp_min_(-half).clamp_max_(half - 1)


def half_ranges(bits: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor([2.0 ** (width - 1) for width in bits], device=device)


@dataclass(frozen=True)
class Rounding:
    positions: torch.Tensor  # F32 [batch, out, in], in units of the scale: each rounds to its code
    scales: torch.Tensor  # F32 [batch, out, groups], at values that F16 holds
    bits: tuple[int, ...]

    def result(self, member: int) -> QuantizedWeight:
        half = 2 ** (self.bits[member] - 1)
        codes = self.positions[member].round().clamp_(-half, half - 1).to(torch.int8)
        return QuantizedWeight(codes, integer.storable(self.scales[member]).half(), self.bits[member])
