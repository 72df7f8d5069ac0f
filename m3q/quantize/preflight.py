"""Refuse a run that cannot finish, from the config and the headers."""

from m3q.checkpoint.spool import clear_leftovers
from m3q.checkpoint.work import WorkFolder
from m3q.configs.progress import Progress
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.models.survey import Survey
from m3q.quantize.job import Job
from m3q.tuning.resources import require_room


def require_feasible(job: Job, work: WorkFolder, progress: Progress) -> None:
    source, recipe = job.tuning.source, job.recipe
    if source.revision:
        clear_leftovers(source)
    if recipe.max_disk and source.is_complete():
        progress.say(f"{source.name} is on the disk already, so --max-disk has no effect.")
    elif recipe.max_disk:
        _check_spool(job.survey, recipe.max_disk, recipe.ranks_here, progress)
    size = job.problem.at(job.problem.bits).total_bytes
    require_room(job.tuning, job.measured_windows, size, work, job.identity, recipe.max_disk, recipe.ranks_here)


def _check_spool(survey: Survey, max_disk: int, ranks: int, progress: Progress) -> None:
    least = ranks * max(spec.nbytes for spec in survey.specs.values())
    if max_disk < least:
        raise InputError(
            f"--max-disk is {size_text(max_disk)}, and each rank must hold the largest tensor. "
            f"Give {size_text(least, up=True)} or more."
        )
    if max_disk < (two_layers := 2 * survey.total_bytes // len(survey.architecture.moe_layers)):
        progress.say(
            f"With --max-disk under about {size_text(two_layers)}, the work waits, and fetches some tensors again."
        )
