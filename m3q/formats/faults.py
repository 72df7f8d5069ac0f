"""Checks of scales that several formats share. Each returns what is wrong, to follow a tensor's name, or None."""

import math
from collections.abc import Callable, Mapping

import torch

DAMAGED = "The checkpoint is damaged: download or make it again."
NOT_FINITE = f"holds NaN or infinite values. {DAMAGED}"
NOT_POSITIVE = f"must be positive. {DAMAGED}"
ONLY_ZEROS = f"holds only zeros. {DAMAGED}"

# The largest outliers known in trained matrices are a hundred times smaller.
LARGEST_WEIGHT = 4096.0
# Kernels take the reciprocal of a scale for a whole tensor, and both must be normal numbers of F32.
F32_RANGE = (torch.finfo(torch.float32).tiny, 1 / torch.finfo(torch.float32).tiny)
# Outside this range, the keys and values of any model would all overflow an FP8 cache, or all round to zero.
CACHE_RANGE = (1e-9, 256.0)


def range_fault(scales: torch.Tensor, usable: tuple[float, float]) -> str | None:
    """For the few scales by which a kernel divides a whole tensor."""
    for value in scales.double().flatten().tolist():
        if not math.isfinite(value):
            return NOT_FINITE
        if value <= 0:
            return NOT_POSITIVE
        if not usable[0] <= value <= usable[1]:
            return f"is outside the range that its kernel can use, {usable[0]:.3g} to {usable[1]:.3g}. {DAMAGED}"
    return None


def peak_fault(largest_scale: float, largest_code: float) -> str | None:
    if not math.isfinite(largest_scale):
        return NOT_FINITE
    if largest_scale * largest_code > LARGEST_WEIGHT:
        return f"holds a scale that gives weights above {LARGEST_WEIGHT:,.0f}, which no trained model has. {DAMAGED}"
    return None


def group_fault(
    parts: Mapping[str, torch.Tensor],
    suffix: str,
    decode: Callable[[Mapping[str, torch.Tensor]], torch.Tensor],
    largest_code: float,
    *,
    is_signed: bool,
) -> str | None:
    """For a matrix's scales in F16, BF16 or F32. The codes are read only if a scale is zero."""
    scales = parts[suffix]
    low, high = (bound.item() for bound in (scales.abs() if is_signed else scales).aminmax())
    if fault := peak_fault(high, largest_code):
        return fault
    if low < 0:
        return NOT_POSITIVE
    if not high:
        return ONLY_ZEROS
    if low:
        return None
    # Zero is right for a group of zeros, and harmless where a dead row's scale underflowed.
    is_zero = scales == 0
    may_have_underflowed = scales.abs().masked_fill_(is_zero, math.inf).min() < torch.finfo(scales.dtype).tiny
    if not may_have_underflowed and decode({**parts, suffix: is_zero.to(scales.dtype)}).any():
        return f"holds a scale of zero for weights that are not zero. {DAMAGED}"
    return None
