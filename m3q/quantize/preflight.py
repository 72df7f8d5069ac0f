"""Refuse a run that cannot finish. Sizes come from the config alone."""

from m3q.checkpoint.work import WorkFolder
from m3q.configs.scheme import Number
from m3q.errors import InputError
from m3q.models.model import Model
from m3q.quantize.job import Job
from m3q.tuning.resources import require_room


def require_feasible(job: Job, work: WorkFolder) -> None:
    size = job.problem.at(job.problem.bits).total_bytes
    require_room(job.tuning, job.measured_windows, size, work, job.settings)


def require_unpacked(model: Model) -> None:
    for weight in model.inventory.weights.values():
        if weight.scheme.number is Number.INTEGER:
            raise InputError(
                f"{weight.module} is already packed as integers, and rounding twice adds the errors up. "
                "Quantize the original checkpoint."
            )
