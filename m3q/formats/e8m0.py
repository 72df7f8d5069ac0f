"""The scale of the MX formats: one byte, worth 2^(byte - 127)."""

import torch

from m3q.formats.faults import ONLY_ZEROS, peak_fault

DTYPES = ("U8", "F8_E8M0")
BYTE_RANGE = (1, 254)  # 0 is below the normal range of F32, and 255 is NaN
_SIGNIFICAND_BITS = 23


def values(scale_bytes: torch.Tensor) -> torch.Tensor:
    return scale_bytes.view(torch.float8_e8m0fnu).float()


def exponent_bytes(positive: torch.Tensor, round_up_from: float, lowered_by: int) -> torch.Tensor:
    """The exponent of each F32 value, plus one where its significand reaches `round_up_from`, less `lowered_by`."""
    carry = round((2 - round_up_from) * 2**_SIGNIFICAND_BITS)
    exponents = (positive.view(torch.int32) + carry) >> _SIGNIFICAND_BITS
    return (exponents - lowered_by).clamp_(*BYTE_RANGE).to(torch.uint8)


def fault(scale_bytes: torch.Tensor, largest_code: float) -> str | None:
    largest = scale_bytes.view(torch.uint8).max()
    return peak_fault(values(largest).item(), largest_code) if largest else ONLY_ZEROS
