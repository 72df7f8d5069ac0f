"""Integer codes for a batch of matrices, each of its own width."""

import torch

# Descent keeps positions as I16, with 2^(bits - 1) codes at this value. Its step is bound by memory traffic,
# and F32 would add half to that.
FIXED_POINT_HALF = 2**14


def nearest_codes(positions: torch.Tensor, half: torch.Tensor) -> torch.Tensor:
    """`half` is 2^(bits - 1), shaped to broadcast."""
    return positions.round().clamp_min_(-half).clamp_max_(half - 1)


def half_ranges(bits: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor([2.0 ** (width - 1) for width in bits], device=device)
