"""How much data and work each `--effort` spends."""

from dataclasses import dataclass
from enum import StrEnum


class Effort(StrEnum):
    RTN = "rtn"
    FAST = "fast"
    STANDARD = "standard"
    BEST = "best"


@dataclass(frozen=True, kw_only=True)
class Tuning:
    scale_candidates: int
    row_blocks: int  # error is fed from one block of rows to the next, but not inside a block
    steps: int  # of sign-gradient descent
    batch_tokens: int  # for each expert and step


@dataclass(frozen=True, kw_only=True)
class Preset:
    samples: int
    seq_len: int
    measured_windows: int  # the backward pass keeps every layer's input on disk, so it takes only the first few
    tuning: Tuning | None  # None is plain rounding
    auto_round_steps: int = 0  # for --engine auto-round, which starts from plain rounding and so needs more


PRESETS = {
    Effort.RTN: Preset(samples=16, seq_len=512, measured_windows=16, tuning=None),
    Effort.FAST: Preset(
        samples=16,
        seq_len=512,
        measured_windows=8,
        tuning=Tuning(scale_candidates=8, row_blocks=4, steps=4, batch_tokens=128),
        auto_round_steps=50,
    ),
    Effort.STANDARD: Preset(
        samples=128,
        seq_len=2048,
        measured_windows=64,
        tuning=Tuning(scale_candidates=18, row_blocks=16, steps=12, batch_tokens=512),
        auto_round_steps=200,
    ),
    Effort.BEST: Preset(
        samples=256,
        seq_len=2048,
        measured_windows=128,
        tuning=Tuning(scale_candidates=32, row_blocks=32, steps=100, batch_tokens=1024),
        auto_round_steps=1000,
    ),
}
