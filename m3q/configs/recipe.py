"""What the user asks of `quantize`."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from m3q.configs.budget import Budget
from m3q.configs.effort import Effort
from m3q.errors import InputError

DEMO_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Engine(StrEnum):
    M3Q = "m3q"
    AUTO_ROUND = "auto-round"


@dataclass(frozen=True, kw_only=True)
class TuningRecipe:
    """What every command that rounds weights takes. None leaves a setting to the effort or the device."""

    calib: tuple[str, ...] = ()
    samples: int | None = None
    seq_len: int | None = None
    effort: Effort | None = None
    device: str = "auto"
    max_memory: int | None = None  # bytes of the device
    seed: int = 0

    def __post_init__(self) -> None:
        for flag, value, least in (("--samples", self.samples, 1), ("--seq-len", self.seq_len, 2)):
            if value is not None and value < least:
                raise InputError(f"{flag} is {value}. Give {least} or more.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed is {self.seed}. Give a whole number from 0 to {2**32 - 1}.")


@dataclass(frozen=True, kw_only=True)
class Recipe(TuningRecipe, Budget):
    engine: Engine = Engine.M3Q
    lora: Path | None = None
    devices: tuple[str, ...] = ()  # one for each rank on this machine
    max_disk: int | None = None  # bytes for the weights of a source on the hub

    def __post_init__(self) -> None:
        TuningRecipe.__post_init__(self)
        Budget.__post_init__(self)
        if self.engine is Engine.AUTO_ROUND and self.effort is Effort.RTN:
            raise InputError("--effort rtn tunes nothing, so --engine auto-round has no work. Drop one of them.")
        if self.devices and self.device != "auto":
            raise InputError("--device and --devices both say where to run. Drop one of them.")
