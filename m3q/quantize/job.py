"""A `quantize` recipe made definite: the tuning job, and where the widths come from."""

from dataclasses import dataclass
from typing import Any

import torch

from m3q.checkpoint.reader import read_config
from m3q.checkpoint.source import Source
from m3q.checkpoint.work import WorkFolder
from m3q.configs.progress import Progress
from m3q.configs.recipe import Recipe
from m3q.configs.stored import digest
from m3q.errors import InputError
from m3q.sizing.advice import shortfall
from m3q.sizing.problem import Problem
from m3q.tuning.job import TuningJob


@dataclass(frozen=True)
class Job:
    tuning: TuningJob
    problem: Problem
    settings: dict[str, Any]  # everything that decides the output's bytes; work is resumed only if these match

    @property
    def measured_windows(self) -> torch.Tensor:
        return self.tuning.measured_windows(for_widths=not self.problem.is_settled)


def prepare(source: Source, recipe: Recipe, work: WorkFolder, progress: Progress) -> Job:
    problem = Problem.of(read_config(source.folder), recipe)
    if not problem.fits(problem.at(problem.bits)):
        raise InputError(shortfall(problem))
    tuning, file = TuningJob.prepare(source, recipe, work, progress, engine=recipe.engine), problem.file
    pins = sorted(file.pinned.items()), sorted(file.dense_pins.items())
    settings = {
        "source": source.fingerprint(),
        "bits": problem.bits,
        "dense_bits": problem.dense_bits,
        "group_size": problem.group_size,
        "mix": recipe.mix.value,
        "plan": digest(pins) if any(pins) else None,
        **tuning.settings,
    }
    return Job(tuning, problem, settings)
