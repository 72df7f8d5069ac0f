"""How large the user lets the model be, and what they have decided about its widths."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from m3q.configs.scheme import GROUP_SIZES, UNQUANTIZED, WIDTHS, choices_text
from m3q.configs.serve import Cache
from m3q.configs.settings import Bytes, Tokens
from m3q.errors import InputError

DEFAULT_DENSE_BITS = 8
DEFAULT_GROUP_SIZE = 128
DEFAULT_CONTEXT = 32_768
SERVING_FIELDS = ("gpus", "context", "concurrency", "cache", "indexer_cache", "utilization", "vision")


class Mix(StrEnum):
    EXPERT = "expert"
    LAYER = "layer"


@dataclass(frozen=True, kw_only=True)
class Budget:
    """None leaves a setting to the plan file, or to its default. Every limit that is given holds."""

    bits: float | None = None
    size: Bytes | None = None
    gpus: str | None = None
    context: Tokens | None = None
    concurrency: int = 1
    cache: Cache = Cache.BF16
    indexer_cache: Cache | None = None
    utilization: float = 0.95
    vision: bool = False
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
        for flag, value in (("--size", self.size), ("--context", self.context), ("--concurrency", self.concurrency)):
            if value is not None and value < 1:
                raise InputError(f"{flag} is {value}. Give 1 or more.")
        if Cache.AUTO in self.caches:
            raise InputError("A budget needs the caches' type. Give bf16 or fp8, and not auto.")
        if not 0 < self.utilization <= 1:
            raise InputError(f"--utilization is {self.utilization}. Give a share of the GPUs' memory, such as 0.95.")
        if self.gpus is None and (self.context or self.concurrency > 1):
            raise InputError("--context and --concurrency say what the GPUs must hold. Add --gpus, such as 2x96GB.")

    @property
    def caches(self) -> tuple[Cache, Cache]:
        """For keys and values, and for the indexer's keys."""
        return self.cache, self.indexer_cache or self.cache
