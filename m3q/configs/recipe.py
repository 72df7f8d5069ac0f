"""What the user asks of `quantize`."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from m3q.configs.effort import Effort
from m3q.configs.plan import Plan
from m3q.configs.scheme import GROUP_SIZES, UNQUANTIZED, WIDTHS, choices_text
from m3q.errors import InputError

DEMO_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_DENSE_BITS = 8
DEFAULT_GROUP_SIZE = 128


class Mix(StrEnum):
    EXPERT = "expert"
    LAYER = "layer"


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
    seed: int = 0

    def __post_init__(self) -> None:
        for flag, value, least in (("--samples", self.samples, 1), ("--seq-len", self.seq_len, 2)):
            if value is not None and value < least:
                raise InputError(f"{flag} is {value}. Give {least} or more.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed is {self.seed}. Give a whole number from 0 to {2**32 - 1}.")


@dataclass(frozen=True, kw_only=True)
class Recipe(TuningRecipe):
    """None leaves a setting to the plan file, or to its default."""

    bits: float | None = None
    dense_bits: int | None = None
    group_size: int | None = None
    mix: Mix = Mix.EXPERT
    engine: Engine = Engine.M3Q
    plan: Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits is None and self.plan is None:
            raise InputError("Say how small the model should be: --bits 3.2, for example, or --plan FILE.")
        if self.bits is not None and not WIDTHS[0] <= self.bits <= WIDTHS[-1]:
            raise InputError(f"--bits is {self.bits}. Give a number from {WIDTHS[0]} to {WIDTHS[-1]}, such as 3.2.")
        for flag, value, choices in (
            ("--dense-bits", self.dense_bits, (*WIDTHS, UNQUANTIZED)),
            ("--group-size", self.group_size, GROUP_SIZES),
        ):
            if value is not None and value not in choices:
                raise InputError(f"{flag} is {value}. Use {choices_text(choices)}.")
        if self.engine is Engine.AUTO_ROUND and self.effort is Effort.RTN:
            raise InputError("--effort rtn tunes nothing, so --engine auto-round has no work. Drop one of them.")

    def require_agreement(self, plan: Plan) -> None:
        """A flag beside --plan must not be overruled in silence."""
        for flag, asked, planned in (
            ("--dense-bits", self.dense_bits, plan.dense_bits),
            ("--group-size", self.group_size, plan.group_size),
        ):
            if asked not in (None, planned):
                raise InputError(f"{flag} is {asked}, but {self.plan} says {planned}. Drop the flag, or edit the plan.")
        if self.bits is not None and plan.expert_bits > self.bits + 1e-9:
            raise InputError(f"{self.plan} averages {plan.expert_bits:.3f} bits, over --bits {self.bits}. Drop --bits.")
        if self.mix is Mix.LAYER and any(len({*w.gate_up, *w.down}) > 1 for w in plan.layers.values()):
            raise InputError(f"{self.plan} mixes widths inside a layer, against --mix layer. Drop the flag.")
