"""Scale search: clipping a group's largest weights buys a finer step for all the others."""

from types import ModuleType

import torch

from m3q.formats import fp4
from m3q.formats.fp4 import Scaling


def best_scales(
    groups: torch.Tensor, importance: torch.Tensor, half: torch.Tensor, candidates: int, kernels: ModuleType
) -> torch.Tensor:
    """Shapes as in `search_scales`. Narrow widths gain from deeper clipping, so their search goes further."""
    # Above one, the side of the grid that lacks the last code is clipped less.
    widest, narrowest = 1.1, 1 - 0.85 * half.rsqrt()[:, None]
    ratios = widest + (narrowest - widest) * torch.linspace(0, 1, candidates, device=half.device)
    return kernels.search_scales(groups, importance, half, ratios)


def best_fp4_scales(
    groups: torch.Tensor, importance: torch.Tensor, global_scale: torch.Tensor, scaling: Scaling
) -> torch.Tensor:
    """For one matrix: `[groups, group size, rows]` and `[groups, group size]` give `[groups, rows]`."""
    plain = scaling.plain_bytes(groups.abs().amax(1) / global_scale).short()
    candidates, errors = [], []
    for offset in scaling.search_offsets:
        scales = scaling.values((plain + offset).clamp_(*scaling.byte_range).to(torch.uint8)) * global_scale
        misses = torch.addcmul(groups, fp4.nearest(groups / scales.unsqueeze(1)), scales.unsqueeze(1), value=-1)
        candidates.append(scales)
        errors.append(misses.square_().mul_(importance.unsqueeze(-1)).sum(1))
    return torch.stack(candidates).gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0]
