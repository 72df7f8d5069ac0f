"""A recipe made definite for one source and machine. It needs no weights, so a hub id is refused before they come."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from m3q.checkpoint.reader import read_config
from m3q.checkpoint.source import Source
from m3q.checkpoint.work import WorkFolder
from m3q.configs.effort import PRESETS, Effort, Preset
from m3q.configs.measurement import LayerCosts
from m3q.configs.paths import user_path
from m3q.configs.plan import Plan
from m3q.configs.recipe import DEFAULT_DENSE_BITS, DEFAULT_GROUP_SIZE, Engine, Recipe
from m3q.errors import InputError
from m3q.models.architecture import Architecture
from m3q.models.table import family_of
from m3q.models.tokenizer import load_tokenizer
from m3q.quantize.device import choose_device
from m3q.quantize.progress import Progress
from m3q.quantize.solve import even_costs, solve
from m3q.tuning.auto_round_engine import require_auto_round
from m3q.tuning.calibration import CalibrationSet, load_calibration

_FETCHED = "fetched.json"


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    effort: Effort
    device: torch.device
    source: Source
    architecture: Architecture
    calibration: CalibrationSet | None
    given_plan: Plan | None
    settings: dict[str, Any]  # everything that decides the output's bytes; work is resumed only if these match

    @property
    def preset(self) -> Preset:
        return PRESETS[self.effort]

    @property
    def windows(self) -> torch.Tensor:
        return torch.from_numpy(self.calibration.windows) if self.calibration else torch.empty(0, 0)

    @property
    def measured_windows(self) -> torch.Tensor:
        """m3q's tuner needs the measuring pass even with a plan, for its output metrics."""
        tunes_itself = self.preset.tuning is not None and self.recipe.engine is Engine.M3Q
        return self.windows[: self.preset.measured_windows if tunes_itself or not self.given_plan else 0]

    @property
    def streams(self) -> tuple[str, ...]:
        """The calibration activations that the engine carries from layer to layer."""
        if self.preset.tuning is None:
            return ()
        needs_source = self.recipe.engine is Engine.AUTO_ROUND or self.preset.tuning.corrects_drift
        return ("quantized", "source") if needs_source else ("quantized",)

    def plan(self, costs: dict[int, LayerCosts] | None = None) -> Plan:
        """With no costs, the widths are spread evenly, which also predicts the size of any other solution."""
        if self.given_plan:
            return self.given_plan
        costs = costs or even_costs(self.architecture.moe_layers, self.architecture.experts)
        widths = solve(costs, self.settings["bits"], self.recipe.mix)
        return Plan(self.settings["group_size"], self.settings["dense_bits"], widths)

    def remember_fetched(self, source: str, work: WorkFolder) -> None:
        """The hub may answer differently next time, and a resumed run must not depend on that."""
        data = self.calibration and asdict(self.calibration) | {"windows": self.calibration.windows.tolist()}
        asked = _asked(source, self.recipe, self.effort)
        work.save_record(_FETCHED, {"asked": asked, "revision": self.source.revision, "calibration": data})


def prepare(source_name: str, recipe: Recipe, work: WorkFolder, progress: Progress) -> Job:
    device = choose_device(recipe.device, work.earlier_settings().get("device"), progress)
    effort = recipe.effort or (Effort.STANDARD if device.type == "cuda" else Effort.FAST)
    if recipe.engine is Engine.AUTO_ROUND:
        require_auto_round()
    fetched = work.load_record(_FETCHED) if work.has(_FETCHED) else {}
    if fetched.get("asked") != _asked(source_name, recipe, effort):
        fetched = {}

    source = Source.locate(source_name, fetched.get("revision"))
    config = read_config(source.folder)
    family = family_of(config)
    architecture = family.architecture(config)
    if not architecture.moe_layers:
        raise InputError("config.json describes no layer with experts, so --bits has nothing to act on.")
    plan = None
    if recipe.plan:
        plan = Plan.load(recipe.plan, architecture.moe_layers, architecture.experts)
        recipe.require_agreement(plan)
    fingerprint = source.fingerprint()
    progress.say(f"{family.title} from {source.name}, on {device}, at effort {effort}.")

    calibration = _calibration(recipe, effort, source, architecture, fetched.get("calibration"), progress)
    settings = {
        "source": fingerprint,
        "bits": plan.expert_bits if plan else recipe.bits,
        "dense_bits": plan.dense_bits if plan else recipe.dense_bits or DEFAULT_DENSE_BITS,
        "group_size": plan.group_size if plan else recipe.group_size or DEFAULT_GROUP_SIZE,
        "mix": recipe.mix.value,
        "plan": plan and hashlib.sha256(json.dumps(plan.to_json()).encode()).hexdigest(),
        "calibration": calibration and calibration.digest,
        "effort": effort.value,
        "engine": recipe.engine.value,
        "device": device.type,
        "seed": recipe.seed,
    }
    return Job(recipe, effort, device, source, architecture, calibration, plan, settings)


def _asked(source: str, recipe: Recipe, effort: Effort) -> list[Any]:
    return [source, list(recipe.calib), recipe.samples, recipe.seq_len, recipe.seed, effort.value]


def _calibration(
    recipe: Recipe,
    effort: Effort,
    source: Source,
    architecture: Architecture,
    earlier: dict[str, Any] | None,
    progress: Progress,
) -> CalibrationSet | None:
    if effort is Effort.RTN and not recipe.calib:
        return None
    # Files are read again, so that a change to one is noticed.
    if earlier and not (recipe.calib and all(user_path(name).exists() for name in recipe.calib)):
        progress.say("Calibration: using the windows that this run started with.")
        windows = np.array(earlier["windows"], dtype=np.int64)
        return CalibrationSet(windows, earlier["digest"], tuple(earlier["sources"]), earlier["counts"])
    return load_calibration(
        recipe.calib,
        load_tokenizer=lambda: load_tokenizer(source.folder),
        vocab_size=architecture.vocab_size,
        samples=recipe.samples,
        seq_len=recipe.seq_len,
        default_samples=PRESETS[effort].samples,
        default_seq_len=PRESETS[effort].seq_len,
        seed=recipe.seed,
        say=progress.say,
    )
