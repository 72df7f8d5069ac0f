"""What the user asks of `quantize` and `convert`, and how much data and work each `--effort` spends."""

import dataclasses
import os
import re
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from pydantic.dataclasses import dataclass

from m3q.configs.budget import Budget, Cache, ServingBudget
from m3q.configs.gpus import Gpus
from m3q.configs.plan import format_suffix
from m3q.configs.settings import Bytes, Settings, Text, UserPath, repeated
from m3q.configs.units import size_text
from m3q.errors import InputError

DEMO_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Place(NamedTuple):
    rank: int
    local_rank: int
    local_world_size: int  # the ranks on this machine
    attempt: int


def torchrun_place() -> Place | None:
    """This process's rank, or None if torchrun did not start it. Schedulers set WORLD_SIZE too."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return None
    names = "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"
    return Place(*(int(os.environ[name]) for name in names))


def is_follower() -> bool:
    return bool((place := torchrun_place()) and place.rank)


class Effort(StrEnum):
    RTN = "rtn"
    FAST = "fast"
    STANDARD = "standard"
    BEST = "best"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    scale_candidates: int
    row_blocks: int  # error is fed from one block of rows to the next, but not inside a block
    steps: int  # of sign-gradient descent
    cpu_steps: int  # fewer: they would be most of a CPU's work, for a few percent
    batch_tokens: int  # for each expert and step
    slope_tokens: int = 2048  # for each expert's output Hessian of gate+up
    corrects_drift: bool = True  # which takes a pass through the source beside the quantized one

    def steps_on(self, device_type: str) -> int:
        return self.steps if device_type == "cuda" else self.cpu_steps


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset:
    samples: int
    seq_len: int
    measured_windows: int  # the backward pass keeps every layer's input on disk, so it takes only the first few
    tuning: Tuning | None  # None is plain rounding
    auto_round_steps: int = 0  # for --engine auto-round, which starts from plain rounding and so needs more


PRESETS = {
    Effort.RTN: Preset(samples=16, seq_len=512, measured_windows=16, tuning=None),
    Effort.FAST: Preset(
        samples=12,
        seq_len=512,
        measured_windows=6,
        tuning=Tuning(
            scale_candidates=5,
            row_blocks=2,
            steps=24,
            cpu_steps=0,
            batch_tokens=256,
            slope_tokens=512,
            corrects_drift=False,
        ),
        auto_round_steps=50,
    ),
    Effort.STANDARD: Preset(
        samples=128,
        seq_len=2048,
        measured_windows=64,
        tuning=Tuning(scale_candidates=18, row_blocks=16, steps=48, cpu_steps=4, batch_tokens=512),
        auto_round_steps=200,
    ),
    Effort.BEST: Preset(
        samples=256,
        seq_len=2048,
        measured_windows=128,
        tuning=Tuning(scale_candidates=32, row_blocks=32, steps=192, cpu_steps=16, batch_tokens=1024),
        auto_round_steps=1000,
    ),
}


class Engine(StrEnum):
    M3Q = "m3q"
    AUTO_ROUND = "auto-round"


def _parse_devices(text: str, flag: str) -> tuple[str, ...]:
    """Read "0,1", "0-3" or "cuda:0 cuda:1". A device that is named twice gets two ranks."""
    names: list[str] = []
    for word in re.split(r"[\s,;]+", text.strip(" ,;").lower()):
        found = re.fullmatch(r"(?:cuda:)?(\d{1,3})(?:-(\d{1,3}))?", word)
        numbers = range(int(found[1]), int(found[2] or found[1]) + 1) if found else ()
        if not numbers and word != "cpu":
            raise InputError(f"{flag} is {text!r}. Give the GPUs' numbers, such as 0,1 or 0-7.")
        names += [f"cuda:{number}" for number in numbers] or [word]
    return tuple(names)


@dataclass(frozen=True, kw_only=True)
class TuningRecipe(Settings):
    """What every command that rounds weights takes. None leaves a setting to the effort or the device."""

    calib: Annotated[tuple[str, ...], repeated(lambda name, _: [name])] = ()
    samples: Annotated[int | None, Field(ge=1)] = None
    seq_len: Annotated[int | None, Field(ge=2)] = None
    effort: Effort | None = None
    device: Text = "auto"
    max_memory: Bytes | None = None  # of the device
    seed: Annotated[int, Field(ge=0, lt=2**32, description=f"Give a whole number from 0 to {2**32 - 1}.")] = 0
    lora: UserPath | None = None
    devices: Annotated[tuple[str, ...], repeated(_parse_devices)] = ()  # one for each rank on this machine
    max_disk: Bytes | None = None  # for the weights of a source on the hub
    fresh: bool = False  # no cached measurement is used or kept

    def __post_init__(self) -> None:
        if self.devices and self.device != "auto":
            raise InputError("--device and --devices both say where to run. Drop one of them.")
        place = torchrun_place()
        if place and self.devices and len(self.devices) != place.local_world_size:
            raise InputError(
                f"--devices names {len(self.devices)}, and torchrun started {place.local_world_size} ranks here."
            )
        if len({name == "cpu" for name in self.devices}) > 1:
            raise InputError("--devices mixes the CPU with GPUs, which would wait for it. Name one kind.")

    @property
    def own_device(self) -> str:
        place = torchrun_place()
        return self.devices[place.local_rank if place else 0] if self.devices else self.device

    @property
    def ranks_here(self) -> int:
        return place.local_world_size if (place := torchrun_place()) else len(self.devices) or 1


@dataclass(frozen=True, kw_only=True)
class Recipe(TuningRecipe, Budget):
    engine: Engine = Engine.M3Q

    def __post_init__(self) -> None:
        TuningRecipe.__post_init__(self)
        Budget.__post_init__(self)
        if self.engine is Engine.AUTO_ROUND and self.effort is Effort.RTN:
            raise InputError("--effort rtn tunes nothing, so --engine auto-round has no work. Drop one of them.")
        if self.engine is Engine.AUTO_ROUND and (torchrun_place() or self.devices[1:]):
            raise InputError("--engine auto-round tunes a whole layer on one device. Use one, or --engine m3q.")

    @property
    def label(self) -> str:
        """The budget and the format, as they end an output's default name."""
        limit = self.gpus or (size_text(self.size) if self.size else "planned")
        label = (limit if self.bits is None else f"{self.bits:g}bit") + format_suffix(self.format)
        return re.sub(r"[^\w.-]", "", label.replace("×", "x").replace("*", "x"))


class Target(StrEnum):
    VLLM_NATIVE = "vllm-native"
    NVFP4 = "nvfp4"
    MXFP4 = "mxfp4"
    BF16 = "bf16"


class Dialect(StrEnum):
    MODELOPT = "modelopt"
    COMPRESSED_TENSORS = "compressed-tensors"


class Activations(StrEnum):
    FP4 = "fp4"
    BF16 = "bf16"


class DenseFormat(StrEnum):
    BF16 = "bf16"
    MXFP8 = "mxfp8"


class RouterDtype(StrEnum):
    SOURCE = "source"
    BF16 = "bf16"


@dataclass(frozen=True, kw_only=True)
class Conversion(TuningRecipe):
    target: Target
    dialect: Dialect | None = None
    activations: Activations | None = None
    dense_format: DenseFormat = DenseFormat.BF16
    router_dtype: RouterDtype = RouterDtype.SOURCE
    cache: Cache | None = None  # None keeps that of the input's budget
    text_only: bool = False
    link: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for_fp4 = {
            "--dialect": self.dialect,
            "--activations": self.activations,
            "--dense-format": self.dense_format is not DenseFormat.BF16,
            "--router-dtype": self.router_dtype is not RouterDtype.SOURCE,
            "--lora": self.lora,
            "--devices": self.devices,
            "--max-disk": self.max_disk,
            "torchrun": torchrun_place(),
        }
        if not self.rounds and (flag := next((flag for flag, given in for_fp4.items() if given), None)):
            raise InputError(f"{flag} is for nvfp4 and mxfp4, and --target {self.target} rounds nothing. Drop it.")
        if self.target is Target.MXFP4 and self.dialect is Dialect.MODELOPT:
            raise InputError("vLLM reads MXFP4 experts in the compressed-tensors dialect only. Drop --dialect.")
        if self.target is Target.BF16 and self.text_only:
            raise InputError("--text-only writes vLLM's own class, and --target bf16 is for transformers. Drop one.")

    @property
    def rounds(self) -> bool:
        return self.target in (Target.NVFP4, Target.MXFP4)

    @property
    def chosen_dialect(self) -> Dialect:
        return self.dialect or (Dialect.MODELOPT if self.target is Target.NVFP4 else Dialect.COMPRESSED_TENSORS)

    @property
    def rounds_activations(self) -> bool:
        """Whether the result is W4A4. NVFP4 is by default, as NVIDIA's is, if there is data for its input scales."""
        if self.activations:
            return self.activations is Activations.FP4
        return self.target is Target.NVFP4 and (self.effort is not Effort.RTN or bool(self.calib))

    @property
    def settings(self) -> dict[str, Any]:
        """Those that decide the output's bytes, and so must match for a run to resume."""
        settings: dict[str, Any] = {"target": self.target.value, "text_only": self.text_only}
        if self.rounds:
            settings["dialect"] = self.chosen_dialect.value
            settings["activations"] = (Activations.FP4 if self.rounds_activations else Activations.BF16).value
            settings |= {"dense_format": self.dense_format.value, "router_dtype": self.router_dtype.value}
        return settings | ({"cache": self.cache.value} if self.cache else {})

    def serving(self, inherited: dict[str, Any] | None) -> dict[str, Any] | None:
        """The result's serving budget: the input's, with the cache that `--cache` names."""
        if not self.cache:
            return inherited
        budget = dataclasses.replace(ServingBudget.stored(inherited, "The manifest"), cache=self.cache)
        if budget.gpus:
            budget.require_usable_caches(Gpus.parse(budget.gpus))
        return budget.to_json()
