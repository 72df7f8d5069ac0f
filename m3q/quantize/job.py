"""A `quantize` recipe made definite: the tuning job, and where the widths come from."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from m3q import __version__
from m3q.checkpoint.checksums import InputFiles
from m3q.checkpoint.ownership import require_ancestors_spared
from m3q.checkpoint.publish import side_files_of
from m3q.checkpoint.reader import read_config
from m3q.checkpoint.side_files import SideFiles
from m3q.checkpoint.source import Source
from m3q.checkpoint.work import Identity, WorkFolder
from m3q.configs.manifest import Manifest
from m3q.configs.progress import Progress
from m3q.configs.recipe import Recipe
from m3q.configs.scheme import Number
from m3q.configs.stored import digest
from m3q.errors import InputError
from m3q.models.adapter import Adapter
from m3q.models.survey import Survey
from m3q.models.tokenizer import tokenizer_overrides
from m3q.quantize.passes import Order
from m3q.sizing.advice import shortfall
from m3q.sizing.build import Blueprint
from m3q.sizing.problem import Problem
from m3q.tuning.device import require_visible
from m3q.tuning.job import TuningJob
from m3q.tuning.measure_cache import MeasureCache


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    tuning: TuningJob
    problem: Problem
    survey: Survey
    side_files: SideFiles
    identity: Identity

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.identity.settings)

    @property
    def measured_windows(self) -> torch.Tensor:
        return self.tuning.measured_windows(for_widths=not self.problem.is_settled)

    @property
    def measured_from(self) -> dict[str, Any]:
        """What the costs hold for."""
        made_from = {key: self.settings[key] for key in ("source", "calibration", "group_size", "seed")}
        return made_from | {"tokens": self.measured_windows.numel()}

    @property
    def measure_cache(self) -> MeasureCache | None:
        if not len(self.measured_windows) or self.recipe.fresh:
            return None
        checksum = partial(_checksum, self.tuning.source, self.identity.inputs)
        return MeasureCache(
            self.tuning.architecture, checksum, __version__, self.measured_from, self.settings["device"]
        )

    @property
    def order(self) -> Order:
        fingerprint, group_size = self.settings["source"], self.problem.group_size
        return Order(self.tuning, fingerprint, self.measured_windows, group_size, self.recipe.max_disk)


def prepare(source: Source, recipe: Recipe, work: WorkFolder, progress: Progress) -> Job:
    problem = _fitting(Problem.of(read_config(source.folder), recipe))
    for name in recipe.devices:
        require_visible(name)
    survey = _sound_survey(source)  # before the calibration data, which may take minutes to fetch
    require_ancestors_spared(work.output, source.folder)
    inputs = InputFiles(source.files())
    side_files = side_files_of(source, tokenizer_overrides(source), keeps_widths=False)
    problem = _fitting(replace(problem, model=Blueprint.surveyed(survey)))
    if (manifest := Manifest.of(source.folder)) and (bits := manifest.rounded_bits):
        progress.say(f"warning: {source.name} was rounded to {bits:.3g} bits before, and the errors add up.")
    for note in problem.notes:
        progress.say(note)
    own = replace(recipe, device=recipe.own_device, devices=())
    tuning, file = TuningJob.prepare(source, own, work, progress, engine=recipe.engine), problem.file
    pins = sorted(file.pinned.items()), sorted(problem.dense_pins.items())
    settings = {
        "source": source.fingerprint(),
        "bits": problem.bits,
        "dense_bits": problem.dense_bits,
        "group_size": problem.group_size,
        "mix": problem.mix.value,
        "plan": digest(pins) if any(pins) else None,
        **tuning.settings,
    }
    identity = Identity(settings, inputs, None if source.revision else side_files, problem.serving)
    return Job(recipe, tuning, problem, survey, side_files, identity)


def _checksum(source: Source, inputs: InputFiles) -> str:
    return source.checksum_from(inputs.checksums())


def _fitting(problem: Problem) -> Problem:
    if not problem.fits(problem.at(problem.bits)):
        raise InputError(shortfall(problem))
    return problem


def _sound_survey(source: Source) -> Survey:
    survey = Survey.open(source)
    for weight in survey.inventory.require_sound().weights.values():
        if weight.scheme.number is Number.INTEGER:
            raise InputError(
                f"{weight.module} is already packed as integers, and rounding twice adds the errors up. "
                "Quantize the original checkpoint."
            )
    if source.adapter:
        Adapter.open(source.adapter, survey.family, survey.architecture, survey.inventory, survey.specs)
    return survey
