"""A recipe made definite for one source and machine, and checked. No weight has been read yet."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from m3q.checkpoint.reader import read_config
from m3q.checkpoint.side_files import SideFiles
from m3q.checkpoint.source import Source
from m3q.configs.effort import PRESETS, Effort, Preset
from m3q.configs.manifest import MANIFEST_FILE, MEASUREMENT_FILE, PLAN_FILE
from m3q.configs.measurement import LayerCosts
from m3q.configs.plan import Plan
from m3q.configs.recipe import DEFAULT_DENSE_BITS, DEFAULT_GROUP_SIZE, Engine, Recipe
from m3q.models.model import Model
from m3q.models.stream import StreamedModel
from m3q.models.table import family_of
from m3q.models.tokenizer import load_tokenizer
from m3q.quantize import preflight
from m3q.quantize.output import Output
from m3q.quantize.progress import Progress
from m3q.quantize.solve import even_costs, solve
from m3q.tuning.auto_round_engine import require_auto_round
from m3q.tuning.calibration import CalibrationSet, load_calibration


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    effort: Effort
    source: Source
    stream: StreamedModel
    side_files: SideFiles
    calibration: CalibrationSet | None
    given_plan: Plan | None
    folder: Path
    settings: dict[str, Any]  # everything that decides the output's bytes; work is resumed only if these match

    @property
    def model(self) -> Model:
        return self.stream.model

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

    def plan(self, costs: dict[int, LayerCosts] | None = None) -> Plan:
        """With no costs, the widths are spread evenly, which also predicts the size of any other solution."""
        if self.given_plan:
            return self.given_plan
        architecture = self.model.architecture
        costs = costs or even_costs(architecture.moe_layers, architecture.experts)
        widths = solve(costs, self.settings["bits"], self.recipe.mix)
        return Plan(self.settings["group_size"], self.settings["dense_bits"], widths)


def prepare(source_name: str, recipe: Recipe, folder: Path | None, progress: Progress) -> Job:
    device = preflight.choose_device(recipe.device)
    effort = recipe.effort or (Effort.STANDARD if device.type == "cuda" else Effort.FAST)
    if recipe.engine is Engine.AUTO_ROUND:
        require_auto_round()

    # What the config alone can refuse is refused before a hub id's weights are downloaded.
    source = Source.locate(source_name)
    config = read_config(source.folder)
    family = family_of(config)
    architecture = family.architecture(config)
    plan = Plan.load(recipe.plan.expanduser(), architecture.moe_layers, architecture.experts) if recipe.plan else None
    if plan:
        recipe.require_agreement(plan)
    bits = plan.expert_bits if plan else recipe.bits
    folder = folder.expanduser() if folder else Path(f"{Path(source.name).name}-{bits:.3g}bit")
    preflight.require_apart(source.folder, folder)
    progress.say(f"{family.title} from {source.name}, on {device}, at effort {effort}.")

    calibration = None
    if effort is not Effort.RTN or recipe.calib:
        calibration = load_calibration(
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
    if missing := source.missing_bytes():
        preflight.require_disk(source.folder, missing, f"Downloading {source.name}")
    source.download()

    model = Model.open(source.folder)
    preflight.require_quantizable(model)
    settings = {
        "source": model.checkpoint.fingerprint(),
        "bits": bits,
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
    stream = StreamedModel(model, calibration.windows.shape[1] if calibration else 1, device)
    side_files = SideFiles.of(model.checkpoint, reserved=(MANIFEST_FILE, PLAN_FILE, MEASUREMENT_FILE))
    job = Job(recipe, effort, source, stream, side_files, calibration, plan, folder, settings)
    preflight.require_packable(Output(model, job.plan()))
    return job
