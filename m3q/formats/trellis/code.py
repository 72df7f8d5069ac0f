"""The trellis code: a window slides along a ring of bits, and a hash turns each window into two integers."""

from dataclasses import dataclass
from functools import cache

import torch

from m3q.errors import InputError
from m3q.formats import bitstream

RING_ROWS, RING_COLUMNS = 4, 32
RING_WEIGHTS = RING_ROWS * RING_COLUMNS
RING_STEPS = RING_WEIGHTS // 2
ESCAPE_BITS = 8
BIT_WIDTHS = (1.5, 2, 2.5, 3, 3.5, 4, ESCAPE_BITS)
# Projects the hash's four bytes on a plane, 45° apart. The points fill an octagon, much as a Gaussian fills a disc.
OCTAGON = ((1, 0, 1, -1), (0, 1, 1, 1))
_FIRST_TWO = ((1, 0, 0, 0), (0, 1, 0, 0))
# What every implementation of the search shares. Decoding needs neither.
SEAM_STEPS = 12  # searched on each side of a ring's seam, to choose the state there
LARGEST_TARGET = 383  # the codewords' own reach
MOST_DOUBLINGS = 3  # of a row's weight in its ring. Powers of two keep the costs exact in F16 operands


@dataclass(frozen=True)
class Code:
    """One bit width of a codebook."""

    step_bits: int  # by which the window moves for each pair of weights
    window_bits: int
    multiplier: int
    deviation: float  # the encoder scales weights to this root mean square; decoding does not need it

    @property
    def bits(self) -> float:
        return self.step_bits / 2

    @property
    def ring_words(self) -> int:
        return RING_STEPS * self.step_bits // 32

    @property
    def states(self) -> int:
        """A state is the bits that a window shares with the next."""
        return 2 ** (self.window_bits - self.step_bits)

    @property
    def is_escape(self) -> bool:
        """Whether the windows do not overlap, and are simply two I8 numbers."""
        return self.bits == ESCAPE_BITS


ESCAPE = Code(step_bits=16, window_bits=16, multiplier=1, deviation=31)

# Stored checkpoints name a codebook, so its windows and multipliers must never change. All cost the same to decode.
# Two more window bits lower the error by 2 to 5%, and make the search four times as long.
CODEBOOKS = {
    "octagon12": (
        Code(3, 11, 0x9A60C1BF, 132),
        Code(4, 12, 0xD0A072DE, 124),
        Code(5, 12, 0xBD8F9BF9, 117),
        Code(6, 12, 0x460EDF53, 112),
        Code(7, 12, 0x456E8DC5, 106),
        Code(8, 13, 0xC97BD7FC, 104),
    ),
    "octagon14": (
        Code(3, 12, 0xE58F4FC3, 132),
        Code(4, 13, 0x7AC7EED1, 124),
        Code(5, 14, 0x7DD68E4F, 119),
        Code(6, 14, 0xD21D6383, 114),
        Code(7, 14, 0xD103878D, 108),
        Code(8, 14, 0x7DC3DB21, 106),
    ),
    "octagon16": (
        Code(3, 14, 0x732B1331, 132),
        Code(4, 15, 0x341791B3, 124),
        Code(5, 16, 0xBC29061B, 119),
        Code(6, 16, 0x7537E1FD, 114),
        Code(7, 16, 0x13C5FD04, 110),
        Code(8, 16, 0x8D3CE3EB, 106),
    ),
}
DEFAULT_CODEBOOK = "octagon14"


def code_for(codebook: str, bits: float) -> Code:
    if codebook not in CODEBOOKS:
        raise InputError(f"The trellis codebook {codebook!r} is not one of {', '.join(CODEBOOKS)}. Upgrade m3q.")
    if bits not in BIT_WIDTHS:
        raise InputError(f"A trellis cannot have {bits} bits. Use one of {', '.join(map(str, BIT_WIDTHS))}.")
    return next(code for code in (*CODEBOOKS[codebook], ESCAPE) if code.bits == bits)


def project(hashes: torch.Tensor, projection: tuple[tuple[int, ...], ...] = OCTAGON) -> torch.Tensor:
    """From the four low bytes of I64 `[...]`, read as signed, to F32 `[..., 2]`."""
    octets = hashes[..., None].view(torch.int8)[..., :4].float()
    return octets @ octets.new_tensor(projection).T


def codewords(code: Code, device: torch.device) -> torch.Tensor:
    """F32 `[2^window_bits, 2]`: the two integers that each window stands for."""
    hashes = torch.arange(2**code.window_bits, device=device) * code.multiplier
    return project(hashes, _FIRST_TWO if code.is_escape else OCTAGON)


cached_codewords = cache(codewords)


def into_rings(matrices: torch.Tensor) -> torch.Tensor:
    """From `[..., rows, columns]` to `[..., rows / 4, columns / 32, 128]`. Pairs go down the rows, and then across."""
    split = matrices.unflatten(-1, (-1, RING_COLUMNS // 2, 2)).unflatten(-4, (-1, RING_ROWS))
    return split.movedim(-4, -2).flatten(-3)


def from_rings(rings: torch.Tensor) -> torch.Tensor:
    """The inverse of `into_rings`."""
    return rings.unflatten(-1, (-1, RING_ROWS, 2)).movedim(-2, -4).flatten(-3).flatten(-3, -2)


def pack(windows: torch.Tensor, code: Code) -> torch.Tensor:
    """From the windows of closed rings, `[..., 64]`, to their words, I32 `[..., ring_words]`."""
    if code.is_escape:
        return windows.to(torch.int16).contiguous().view(torch.int32)
    return bitstream.pack((windows & 2**code.step_bits - 1).to(torch.uint8), code.step_bits)


def unpack(words: torch.Tensor, code: Code) -> torch.Tensor:
    """The inverse of `pack`, in I32."""
    if code.is_escape:
        return words.contiguous().view(torch.int16).int() & 0xFFFF
    symbols = bitstream.unpack(words, code.step_bits).int()
    windows = symbols.clone()
    for ahead in range(1, -(-code.window_bits // code.step_bits)):
        windows |= symbols.roll(-ahead, dims=-1) << ahead * code.step_bits
    return windows & 2**code.window_bits - 1
