"""A tuning recipe made definite for one source and machine. It needs no weights, so it can refuse before they come."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from m3q.checkpoint.reader import read_config
from m3q.checkpoint.source import Source
from m3q.checkpoint.work import WorkFolder
from m3q.configs.effort import PRESETS, Effort, Preset
from m3q.configs.paths import user_path
from m3q.configs.progress import Progress
from m3q.configs.recipe import Engine, TuningRecipe
from m3q.data import CalibrationSet, load_calibration
from m3q.errors import InputError
from m3q.models.architecture import Architecture
from m3q.models.stream import compute_dtype
from m3q.models.table import family_of
from m3q.models.tokenizer import load_tokenizer
from m3q.tuning.auto_round_engine import require_auto_round
from m3q.tuning.device import choose_device
from m3q.tuning.needs import Needs, stream_names

_WINDOWS = "calibration.json"


@dataclass(frozen=True)
class TuningJob:
    recipe: TuningRecipe
    effort: Effort
    engine: Engine
    device: torch.device
    source: Source
    architecture: Architecture
    calibration: CalibrationSet | None
    is_watched: bool  # the caller wants to see activations, even under plain rounding

    @classmethod
    def prepare(
        cls,
        source: Source,
        recipe: TuningRecipe,
        work: WorkFolder,
        progress: Progress,
        *,
        engine: Engine = Engine.M3Q,
        is_watched: bool = False,
    ) -> "TuningJob":
        device = choose_device(recipe.device, work.earlier_settings().get("device"), progress)
        effort = recipe.effort or (Effort.STANDARD if device.type == "cuda" else Effort.FAST)
        if engine is Engine.AUTO_ROUND:
            require_auto_round()
        config = read_config(source.folder)
        family = family_of(config)
        architecture = family.architecture(config)
        if not architecture.moe_layers:
            raise InputError("config.json describes no layer with experts, so there is nothing to quantize.")
        progress.say(f"{family.title} from {source.name}, on {device}, at effort {effort}.")
        calibration = None
        if effort is not Effort.RTN or recipe.calib or is_watched:
            calibration = _remembered(source, recipe, effort, work, progress) or load_calibration(
                recipe.calib,
                load_tokenizer=lambda: load_tokenizer(source),
                vocab_size=architecture.vocab_size,
                samples=recipe.samples,
                seq_len=recipe.seq_len,
                default_samples=PRESETS[effort].samples,
                default_seq_len=PRESETS[effort].seq_len,
                seed=recipe.seed,
                say=progress.say,
            )
        elif recipe.samples or recipe.seq_len:
            progress.say("Plain rounding reads no data unless --calib is given, so --samples and --seq-len do nothing.")
        return cls(recipe, effort, engine, device, source, architecture, calibration, is_watched)

    @property
    def preset(self) -> Preset:
        return PRESETS[self.effort]

    @property
    def windows(self) -> torch.Tensor:
        return torch.from_numpy(self.calibration.windows) if self.calibration else torch.empty(0, 0)

    def measured_windows(self, for_widths: bool) -> torch.Tensor:
        """m3q's tuner needs the measuring pass even with no widths to choose, for its output metrics."""
        tunes_itself = self.preset.tuning is not None and self.engine is Engine.M3Q
        return self.windows[: self.preset.measured_windows if tunes_itself or for_widths else 0]

    @property
    def streams(self) -> tuple[str, ...]:
        return stream_names(self.preset, self.engine, self.is_watched)

    @property
    def needs(self) -> Needs:
        itemsize = compute_dtype(self.device).itemsize
        return Needs(self.architecture, self.preset, self.engine, len(self.streams), self.windows.numel(), itemsize)

    @property
    def settings(self) -> dict[str, Any]:
        """This job's share of what decides the output's bytes."""
        return {
            "calibration": self.calibration and self.calibration.digest,
            "effort": self.effort.value,
            "engine": self.engine.value,
            "device": self.device.type,
            "seed": self.recipe.seed,
        }

    def describe_calibration(self) -> dict[str, Any] | None:
        return self.calibration.describe() if self.calibration else None

    def remember_windows(self, work: WorkFolder) -> None:
        """The hub may answer differently next time, and a resumed run must not depend on that."""
        if data := self.calibration:
            asked = _asked(self.source, self.recipe, self.effort)
            work.save_record(_WINDOWS, {"asked": asked, **asdict(data), "windows": data.windows.tolist()})


def _asked(source: Source, recipe: TuningRecipe, effort: Effort) -> list[Any]:
    return [source.name, source.revision, list(recipe.calib), recipe.samples, recipe.seq_len, recipe.seed, effort.value]


def _remembered(
    source: Source, recipe: TuningRecipe, effort: Effort, work: WorkFolder, progress: Progress
) -> CalibrationSet | None:
    earlier = work.load_record(_WINDOWS) if work.has(_WINDOWS) else {}
    # Files are read again, so that a change to one is noticed.
    only_files = recipe.calib and all(user_path(name).exists() for name in recipe.calib)
    if only_files or earlier.get("asked") != _asked(source, recipe, effort):
        return None
    progress.say("Calibration: using the windows that this run started with.")
    windows = np.array(earlier["windows"], dtype=np.int64)
    return CalibrationSet(
        windows, earlier["digest"], tuple(earlier["sources"]), earlier["counts"], earlier.get("source_fingerprint", {})
    )
