"""What the user asks of `quantize`."""

import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from m3q.configs.budget import Budget
from m3q.configs.effort import Effort
from m3q.configs.settings import Bytes
from m3q.configs.torchrun import torchrun_place
from m3q.configs.units import size_text
from m3q.errors import InputError

DEMO_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Engine(StrEnum):
    M3Q = "m3q"
    AUTO_ROUND = "auto-round"


def _parse_devices(text: str, flag: str) -> tuple[str, ...]:
    """From "0,1", "0-3" or "cuda:0 cuda:1". A device that is named twice gets two ranks."""
    names: list[str] = []
    for word in re.split(r"[\s,;]+", text.strip(" ,;").lower()):
        found = re.fullmatch(r"(?:cuda:)?(\d{1,3})(?:-(\d{1,3}))?", word)
        numbers = range(int(found[1]), int(found[2] or found[1]) + 1) if found else ()
        if not numbers and word != "cpu":
            raise InputError(f"{flag} is {text!r}. Give the GPUs' numbers, such as 0,1 or 0-7.")
        names += [f"cuda:{number}" for number in numbers] or [word]
    return tuple(names)


@dataclass(frozen=True, kw_only=True)
class TuningRecipe:
    """What every command that rounds weights takes. None leaves a setting to the effort or the device."""

    calib: tuple[str, ...] = ()
    samples: int | None = None
    seq_len: int | None = None
    effort: Effort | None = None
    device: str = "auto"
    max_memory: Bytes | None = None  # of the device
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
    devices: Annotated[tuple[str, ...], _parse_devices] = ()  # one for each rank on this machine
    max_disk: Bytes | None = None  # for the weights of a source on the hub
    fresh: bool = False  # no cached measurement is used or kept

    def __post_init__(self) -> None:
        TuningRecipe.__post_init__(self)
        Budget.__post_init__(self)
        if self.engine is Engine.AUTO_ROUND and self.effort is Effort.RTN:
            raise InputError("--effort rtn tunes nothing, so --engine auto-round has no work. Drop one of them.")
        if self.devices and self.device != "auto":
            raise InputError("--device and --devices both say where to run. Drop one of them.")
        place = torchrun_place()
        if place and self.devices and len(self.devices) != place.neighbours:
            raise InputError(
                f"--devices names {len(self.devices)}, and torchrun started {place.neighbours} ranks here."
            )
        if len({name == "cpu" for name in self.devices}) > 1:
            raise InputError("--devices mixes the CPU with GPUs, which would wait for it. Name one kind.")
        if self.engine is Engine.AUTO_ROUND and (place or self.devices[1:]):
            raise InputError("--engine auto-round tunes a whole layer on one device. Use one, or --engine m3q.")

    @property
    def own_device(self) -> str:
        place = torchrun_place()
        return self.devices[place.local_rank if place else 0] if self.devices else self.device

    @property
    def ranks_here(self) -> int:
        return place.neighbours if (place := torchrun_place()) else len(self.devices) or 1

    @property
    def label(self) -> str:
        """For the name of an output."""
        if self.bits is not None:
            return f"{self.bits:g}bit"
        limit = self.gpus or (size_text(self.size) if self.size else "planned")
        return re.sub(r"[^\w.-]", "", limit.replace("×", "x").replace("*", "x"))
