"""How large the user lets the model be, and what they have decided about its widths."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from m3q.configs.scheme import GROUP_SIZES, UNQUANTIZED, WIDTHS, choices_text
from m3q.configs.serve import ServingBudget
from m3q.configs.settings import Bytes
from m3q.errors import InputError

DEFAULT_DENSE_BITS = 8
DEFAULT_GROUP_SIZE = 128
DEFAULT_CONTEXT = 32_768


class Mix(StrEnum):
    EXPERT = "expert"
    LAYER = "layer"


@dataclass(frozen=True, kw_only=True)
class Budget(ServingBudget):
    """None leaves a setting to the plan file, or to its default. Every limit that is given holds."""

    bits: float | None = None
    size: Bytes | None = None
    dense_bits: int | None = None
    group_size: int | None = None
    mix: Mix | None = None
    plan: Path | None = None

    def __post_init__(self) -> None:
        if all(limit is None for limit in (self.bits, self.size, self.gpus, self.plan)):
            raise InputError(
                "Say how small the model should be: --bits 3.2, --size 170GB, --gpus 2x96GB or --plan FILE."
            )
        if self.bits is not None and not WIDTHS[0] <= self.bits <= WIDTHS[-1]:
            raise InputError(f"--bits is {self.bits}. Give a number from {WIDTHS[0]} to {WIDTHS[-1]}, such as 3.2.")
        for flag, value, choices in (
            ("--dense-bits", self.dense_bits, (*WIDTHS, UNQUANTIZED)),
            ("--group-size", self.group_size, GROUP_SIZES),
        ):
            if value is not None and value not in choices:
                raise InputError(f"{flag} is {value}. Use {choices_text(choices)}.")
        if self.size is not None and self.size < 1:
            raise InputError(f"--size is {self.size}. Give 1 or more.")
        ServingBudget.__post_init__(self)
        if self.plan is None:
            self.require_gpus_for_load()

    def require_gpus_for_load(self) -> None:
        if self.gpus is None and (self.context or (self.concurrency or 1) > 1):
            raise InputError("--context and --concurrency say what the GPUs must hold. Add --gpus, such as 2x96GB.")
