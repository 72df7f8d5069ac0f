"""Predict what rounding one matrix would add to the model's KL from its source.

Rounding errors act as independent noise, so an error `e` in weight `[o, i]` costs
`e² / 2 * Σ_tokens gradient[o]² * input[i]²`. Nothing is fitted to the tokens, so nothing overfits them.
"""

import torch

from m3q.configs.scheme import WIDTHS
from m3q.formats.integer import signed_peak, storable
from m3q.tuning.backend import kernels_for
from m3q.tuning.curvature import product
from m3q.tuning.rounding import half_ranges, nearest_codes
from m3q.tuning.scales import best_scales

_SAMPLED_ROWS = 64
_SCALE_CANDIDATES = 8


def group_sensitivity(inputs: torch.Tensor, gradients: torch.Tensor, group_size: int) -> torch.Tensor:
    """F32 `[out, groups]`: the KL, summed over these tokens, of noise of variance one in a group of weights."""
    energy = inputs.square().unflatten(1, (-1, group_size)).sum(-1)
    return product(gradients.square(), energy) / 2


def costs_by_width(weight: torch.Tensor, sensitivity: torch.Tensor) -> torch.Tensor:
    """`[len(WIDTHS)]`. A group's noise grows with its peak; a sample of rows gives the factor for each width."""
    groups = weight.unflatten(1, (sensitivity.shape[1], -1))
    peaks = signed_peak(groups).float()
    stride = max(len(weight) // _SAMPLED_ROWS, 1)
    sample = groups[::stride] / storable(peaks[::stride]).unsqueeze(-1)
    sample = sample.permute(1, 2, 0).expand(len(WIDTHS), -1, -1, -1).contiguous()

    half, even = half_ranges(WIDTHS, weight.device), torch.ones(sample.shape[:3], device=weight.device)
    scales = best_scales(sample, even, half, _SCALE_CANDIDATES, kernels_for(weight.device)).unsqueeze(2)
    errors = sample - nearest_codes(sample / scales, half.view(-1, 1, 1, 1)) * scales
    return errors.square().mean((1, 2, 3)) * (sensitivity * peaks.square()).sum()
