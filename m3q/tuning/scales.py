"""Scale search: clipping a group's largest weights buys a finer step for all the others."""

from types import ModuleType

import torch


def best_scales(
    groups: torch.Tensor, importance: torch.Tensor, half: torch.Tensor, candidates: int, kernels: ModuleType
) -> torch.Tensor:
    """Shapes as in `search_scales`. Narrow widths gain from deeper clipping, so their search goes further."""
    # Above one, the side of the grid that lacks the last code is clipped less.
    widest, narrowest = 1.1, 1 - 0.85 * half.rsqrt()[:, None]
    ratios = widest + (narrowest - widest) * torch.linspace(0, 1, candidates, device=half.device)
    return kernels.search_scales(groups, importance, half, ratios)
