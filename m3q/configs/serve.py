"""What the user asks of `serve`."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from m3q.configs.settings import Words
from m3q.errors import InputError


class Cache(StrEnum):
    AUTO = "auto"
    BF16 = "bf16"
    FP8 = "fp8"


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    gpus: str | None = None
    cache: Cache = Cache.AUTO
    bits: float | None = None
    plan: Path | None = None
    dense_bits: int | None = None
    group_size: int | None = None
    vllm_args: Words = ()

    def __post_init__(self) -> None:
        if self.gpus is not None and not self.gpus.strip(" 0"):
            raise InputError(f"--gpus is {self.gpus!r}. Give a count, or GPUs such as 2x96GB.")
        if (self.dense_bits or self.group_size) and self.bits is None and not self.plan:
            raise InputError("--dense-bits and --group-size are for rounding on load. Add --bits or --plan.")

    @property
    def rounding(self) -> dict[str, Any]:
        """The plugin's settings for rounding on load. There are none for a checkpoint that is served as it is."""
        asked = {"bits": self.bits, "plan": self.plan and str(self.plan.resolve())}
        asked |= {"dense_bits": self.dense_bits, "group_size": self.group_size}
        return {key: value for key, value in asked.items() if value is not None}
