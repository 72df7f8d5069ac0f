"""exllamav3's EXL3, which m3q only reads: `diag(svh) · H · codes · H · diag(suh)`, with Hadamard blocks of 128.

Each 16 × 16 tile of codes is one ring of bits. A weight is a hash of the 16 bits that end at its place in the ring.
Both sides of a matrix are padded to whole blocks.
"""

from dataclasses import dataclass
from functools import cache

import torch

from m3q.errors import InputError
from m3q.formats.base import ALL, Format, Parts, Scheme, Shape, Specs, TensorSpec
from m3q.formats.faults import DAMAGED
from m3q.formats.trellis.weight import HADAMARD_SIZE, rotate

_TILE, _WINDOW_BITS = 16, 16
_MULTIPLIERS = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
_MARKED = ("mcg", "mul1")  # a part of that name chooses the codebook, and holds its multiplier
_HALF_WIDTHS = (1.5, 2.5, 3.5)  # with mul1 alone


@dataclass(frozen=True)
class Exl3(Format):
    codebook: str

    name = "EXL3"
    suffixes = ("trellis", "suh", "svh", *_MARKED)
    group_size = 0

    @property
    def bit_widths(self) -> tuple[float, ...]:  # type: ignore[override]
        return tuple(sorted([*range(1, 9), *(_HALF_WIDTHS if self.codebook == "mul1" else ())]))

    def claims(self, specs: Specs) -> bool:
        return "trellis" in specs and next((name for name in _MARKED if name in specs), "3inst") == self.codebook

    def scheme_of(self, shape: Shape, specs: Specs) -> Scheme:
        return self.scheme(next((b for b in self.bit_widths if specs["trellis"].shape[-1:] == (_TILE * b,)), None))

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        rows, columns = map(_padded, shape)
        return {
            "trellis": TensorSpec("I16", (columns // _TILE, rows // _TILE, int(_TILE * scheme.bits))),
            "suh": TensorSpec("F16", (columns,)),
            "svh": TensorSpec("F16", (rows,)),
        } | ({self.codebook: TensorSpec("I32", ())} if self.codebook in _MARKED else {})

    def decode(self, parts: Parts) -> torch.Tensor:
        """With its padding, since the tensors do not say where that begins."""
        if self.codebook in _MARKED and int(parts[self.codebook]) % 2**32 != _MULTIPLIERS[self.codebook]:
            raise InputError(f"Its {self.codebook} tensor does not hold that codebook's multiplier. {DAMAGED}")
        by_input = rotate(self.codes(parts["trellis"])).mul_(parts["svh"].float())
        return rotate(by_input.T.contiguous()).mul_(parts["suh"].float() / HADAMARD_SIZE)

    def codes(self, trellis: torch.Tensor) -> torch.Tensor:
        """The rotated matrix, as F32 `[in, out]`."""
        first, second, shifts = _window_places(trellis.shape[-1], trellis.device)
        units = trellis.int() & 0xFFFF
        windows = ((units[..., first] << 16 | units[..., second]) >> shifts) & 0xFFFF
        tiles = _codebook(self.codebook, trellis.device)[windows].unflatten(-1, (_TILE, _TILE))
        return tiles.transpose(1, 2).reshape(len(trellis) * _TILE, -1)

    def block(self, scheme: Scheme) -> tuple[int, int]:
        return HADAMARD_SIZE, HADAMARD_SIZE

    def shard(self, suffix: str, part: torch.Tensor, shape: Shape, rows: slice, columns: slice = ALL) -> torch.Tensor:
        return super().shard(suffix, part, tuple(map(_padded, shape)), rows, columns)

    def axes(self, suffix: str) -> tuple[int | None, int | None]:
        return {"trellis": (1, 0), "suh": (None, 0), "svh": (0, None)}.get(suffix, (None, None))


EXL3_FORMATS = tuple(map(Exl3, _MULTIPLIERS))


def _padded(size: int) -> int:
    return -(-size // HADAMARD_SIZE) * HADAMARD_SIZE


@cache
def _window_places(units: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each weight of a tile, by input and then output: the two 16-bit units that hold its window, and its shift."""
    # The ring is in the order of a tensor core's operand: by out % 8, in // 2 % 4, out // 8, in // 8 and in % 2.
    place = torch.arange(_TILE * _TILE, device=device).view(8, 4, 2, 2, 2).permute(3, 1, 4, 2, 0).flatten()
    start = (place + 1) * units // _TILE - _WINDOW_BITS  # at a half width, the odd places take the extra bit
    # The ring runs from the top of each little-endian 32-bit word, so neighbouring units are swapped.
    first, second = (((start // 16 + step) % units) ^ 1 for step in (0, 1))
    return first, second, (16 - start % 16).int()


@cache
def _codebook(name: str, device: torch.device) -> torch.Tensor:
    """The value of every window, rounded to F16 as the kernels round it."""
    hashes = torch.arange(2**_WINDOW_BITS) * _MULTIPLIERS[name] + (64248484 if name == "3inst" else 0)
    if name == "mul1":
        byte_sums = sum((hashes >> shift) & 0xFF for shift in (0, 8, 16, 24))
        values = (1024 + byte_sums) * _as_f16(torch.tensor(0x1EEE)) + _as_f16(torch.tensor(0xC931))
    else:
        masked = (hashes & 0x8FFF8FFF) ^ 0x3B603B60
        values = _as_f16(masked) + _as_f16(masked >> 16)
    return values.half().float().to(device)


def _as_f16(bits: torch.Tensor) -> torch.Tensor:
    return bits.to(torch.int16).view(torch.float16).float()
