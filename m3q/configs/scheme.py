"""How one matrix is stored."""

from dataclasses import dataclass

WIDTHS = (2, 3, 4, 8)
UNQUANTIZED = 16
GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True, slots=True)
class Scheme:
    bits: int
    group_size: int


def choices_text(choices: tuple[int, ...]) -> str:
    return f"{', '.join(map(str, choices[:-1]))} or {choices[-1]}"
