"""How one matrix is stored."""

from dataclasses import dataclass
from enum import StrEnum

WIDTHS = (2, 3, 4, 8)
UNQUANTIZED = 16
GROUP_SIZES = (32, 64, 128)


class Number(StrEnum):
    FLOAT = "unquantized"
    INTEGER = "integer"
    BLOCK_FP8 = "block FP8"
    MXFP8 = "MXFP8"
    NVFP4 = "NVFP4"
    MXFP4 = "MXFP4"


@dataclass(frozen=True, slots=True)
class Scheme:
    bits: int
    group_size: int
    number: Number = Number.INTEGER

    def __str__(self) -> str:
        return f"{self.bits} bits in groups of {self.group_size}" if self.number is Number.INTEGER else self.number


PLAIN = Scheme(UNQUANTIZED, 0, Number.FLOAT)
MXFP8 = Scheme(8, 32, Number.MXFP8)
NVFP4 = Scheme(4, 16, Number.NVFP4)
MXFP4 = Scheme(4, 32, Number.MXFP4)


def choices_text(choices: tuple[int, ...]) -> str:
    return f"{', '.join(map(str, choices[:-1]))} or {choices[-1]}"
