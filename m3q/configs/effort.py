"""How much data and work each `--effort` spends."""

from dataclasses import dataclass
from enum import StrEnum

_CPU_STEP_DIVISOR = 12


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
    corrects_drift: bool = True  # which takes a pass through the source beside the quantized one

    def steps_on(self, device_type: str) -> int:
        """Descent is a fifth of the work on a GPU, and would be most of it on a CPU, for a gain of a few percent."""
        return self.steps if device_type == "cuda" else max(self.steps // _CPU_STEP_DIVISOR, 1)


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
        samples=12,
        seq_len=512,
        measured_windows=6,
        tuning=Tuning(scale_candidates=8, row_blocks=4, steps=24, batch_tokens=256, corrects_drift=False),
        auto_round_steps=50,
    ),
    Effort.STANDARD: Preset(
        samples=128,
        seq_len=2048,
        measured_windows=64,
        tuning=Tuning(scale_candidates=18, row_blocks=16, steps=48, batch_tokens=512),
        auto_round_steps=200,
    ),
    Effort.BEST: Preset(
        samples=256,
        seq_len=2048,
        measured_windows=128,
        tuning=Tuning(scale_candidates=32, row_blocks=32, steps=192, batch_tokens=1024),
        auto_round_steps=1000,
    ),
}
