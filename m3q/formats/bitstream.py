"""Dense little-endian bit streams: code k of a row occupies bits k*b to k*b+b-1 of its I32 words."""

import torch

# Eight one-byte codes sit in an int64. Three rounds close the gaps between neighbouring lanes.
_LANE_BITS = (8, 16, 32)


def _lane_mask(lane: int, filled: int) -> int:
    """The low `filled` bits of every other lane."""
    return sum(((1 << filled) - 1) << start for start in range(0, 64, 2 * lane))


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """U8 `[..., n]` to I32 `[..., n * bits / 32]`, for n a multiple of 32."""
    octets = codes.contiguous().view(torch.int64)
    if bits < 8:
        for lane in _LANE_BITS:
            filled = bits * lane // 8
            mask = _lane_mask(lane, filled)
            octets = (octets & mask) | (((octets >> lane) & mask) << filled)
    stream = octets.view(torch.uint8).unflatten(-1, (-1, 8))[..., :bits]
    return stream.flatten(-2).contiguous().view(torch.int32)


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The inverse of `pack`."""
    stream = words.reshape(-1).contiguous().view(torch.uint8).view(-1, bits)
    octets = torch.nn.functional.pad(stream, (0, 8 - bits)).view(-1).view(torch.int64)
    if bits < 8:
        for lane in reversed(_LANE_BITS):
            filled = bits * lane // 8
            mask = _lane_mask(lane, filled)
            octets = (octets & mask) | (((octets >> filled) & mask) << lane)
    return octets.view(torch.uint8).view(*words.shape[:-1], -1)
