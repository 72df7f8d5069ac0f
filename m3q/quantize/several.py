"""`--bits 2.5,3.2,4`: an output for each, from one measuring pass.

The first run gives its windows and its measurement to the others' work folders. From then on each is an ordinary
unfinished run, which needs no cache and can also be finished alone.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from m3q.checkpoint.ownership import output_folder
from m3q.checkpoint.reader import CONFIG_FILE
from m3q.checkpoint.work import WorkFolder
from m3q.configs.manifest import WORK_FOLDER, Manifest
from m3q.configs.progress import Progress
from m3q.configs.recipe import Recipe
from m3q.configs.units import user_path
from m3q.errors import InputError
from m3q.quantize import pipeline
from m3q.quantize.output import Output
from m3q.quantize.resources import require_room
from m3q.quantize.run import BudgetTarget, fitting_problem
from m3q.quantize.sensitivity_cache import SensitivityCache


class Made(NamedTuple):
    folder: Path
    manifest: Manifest
    seconds: float


@torch.no_grad()
def quantize_several(
    name: str, recipes: Sequence[Recipe], parent: Path | None, *, overwrite: bool = False, progress: Progress
) -> list[Made]:
    """Make each output under its default name in `parent`. All are checked before any is begun."""
    progress, results = _SaidOnce(progress), []
    with pipeline.leading() as ranks, ExitStack() as stack:
        works = [stack.enter_context(WorkFolder.locked(folder)) for folder in _folders(name, recipes, parent)]
        targets = _prepared(name, recipes, works, progress)
        finished = _finished([target.output for target in targets], overwrite, progress)
        waiting = [target for target, manifest in zip(targets, finished, strict=True) if not manifest]
        _require_able(waiting, progress)
        for place, (target, manifest) in enumerate(zip(targets, finished, strict=True), 1):
            folder, started = target.output.work.output, time.monotonic()
            if not manifest:
                progress.say(f"Output {place} of {len(targets)}: {folder}.")
                pass_on = partial(_pass_on, waiting.pop(0), waiting)
                manifest = pipeline.run(target.job, target, target.output, ranks, overwrite, progress, pass_on)
            results.append(Made(folder, manifest, time.monotonic() - started))
    return results


def _folders(name: str, recipes: Sequence[Recipe], parent: Path | None) -> list[Path]:
    if len({recipe.label for recipe in recipes}) < len(recipes):
        raise InputError("--bits names a size twice. If its commas are decimal ones, write points, as in 2.5,3.2.")
    home = user_path(parent or "")
    if parent and any((home / own).exists() for own in (CONFIG_FILE, WORK_FOLDER)):
        raise InputError(
            f"{home} holds a checkpoint, or an unfinished one. With several --bits, -o is the folder to put the "
            "outputs in. Choose another."
        )
    return [output_folder(name, home / output_folder(name, None, each.label), each.label) for each in recipes]


def _prepared(
    name: str, recipes: Sequence[Recipe], works: Sequence[WorkFolder], progress: Progress
) -> list[BudgetTarget]:
    """Prepare runs that share a revision and windows: those of an unfinished one, since the hub may have changed."""
    first = next((place for place, work in enumerate(works) if work.earlier_settings()), 0)
    source = works[first].locate(name).with_adapter(recipes[first].lora)
    for recipe in recipes:
        fitting_problem(source, recipe)
    leader = BudgetTarget.prepare(source, recipes[first], works[first], progress)

    def follower(recipe: Recipe, work: WorkFolder) -> BudgetTarget:
        own = work.locate(name, source.revision).with_adapter(recipe.lora)
        return BudgetTarget.prepare(own, recipe, work, progress, leader.job.calibration)

    return [leader if work is works[first] else follower(each, work) for each, work in zip(recipes, works, strict=True)]


def _finished(outputs: Sequence[Output], overwrite: bool, progress: Progress) -> list[Manifest | None]:
    """Each result that is there already. `--overwrite` spares those that the interrupted command has just made."""
    interrupted = next((place for place, each in enumerate(outputs) if each.work.can_resume(each.identity)), 0)

    def result(place: int, output: Output) -> Manifest | None:
        if overwrite and place < interrupted:
            with suppress(InputError):
                return output.work.check_resume(output.identity, False, progress)
        return output.work.check_resume(output.identity, overwrite, progress)

    return [result(place, output) for place, output in enumerate(outputs)]


def _require_able(targets: Sequence[BudgetTarget], progress: Progress) -> None:
    """Refuse now what would stop a later output: a full disk, or a file of the user's in its way."""
    reserved = 0
    for target in targets:
        target.output.require_replaceable(target.own_files)
        require_room(target.job, target.total_bytes, target.output, progress, reserved)
        reserved += max(target.total_bytes - target.output.work.used_bytes(), 0)


def _pass_on(giver: BudgetTarget, heirs: Sequence[BudgetTarget]) -> None:
    """Begin the later runs, with the measurement of the one that has just made it."""
    for heir in heirs:
        heir.output.begin(heir.own_files)
        heir.job.remember_windows(heir.output.work)
        SensitivityCache(giver.job, giver.output).give_to(SensitivityCache(heir.job, heir.output))


class _SaidOnce:
    """The runs have most of their notes in common."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._said = progress, set[str]()

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._progress.say(text)

    def track(self, title: str, steps: Sequence[int], total: int) -> Iterator[int]:
        return self._progress.track(title, steps, total)
