"""Refuse a run that cannot finish. Sizes come from the config alone."""

import math

from m3q.checkpoint.work import WorkFolder
from m3q.configs.scheme import GROUP_SIZES, Number
from m3q.errors import InputError
from m3q.formats import gptq
from m3q.formats.spec import Shape
from m3q.models.model import Model
from m3q.models.planned import packed_schemes
from m3q.quantize.job import Job
from m3q.tuning.resources import require_room


def require_feasible(job: Job, work: WorkFolder) -> None:
    schemes, total = packed_schemes(job.tuning.architecture, job.plan()), 0
    for role, shape in job.tuning.architecture.shapes().items():
        if scheme := schemes.get(role):
            _require_packable(f"The {role.kind} {role.part} matrix of layer {role.layer}", shape, scheme.group_size)
            total += sum(spec.nbytes for spec in gptq.layout(shape, scheme).values())
        else:
            total += 2 * math.prod(shape)
    require_room(job.tuning, job.measured_windows, total, work, job.settings)


def require_unpacked(model: Model) -> None:
    for weight in model.inventory.weights.values():
        if weight.scheme.number is Number.INTEGER:
            raise InputError(
                f"{weight.module} is already packed as integers, and rounding twice adds the errors up. "
                "Quantize the original checkpoint."
            )


def _require_packable(name: str, shape: Shape, group_size: int) -> None:
    rows, columns = shape
    if rows % 32 or columns % group_size:
        working = [size for size in GROUP_SIZES if not columns % size and not rows % 32]
        way_out = f"Use --group-size {working[-1]}." if working else "Both sides must be multiples of 32."
        raise InputError(f"{name} is {rows} × {columns}, which does not pack in groups of {group_size}. {way_out}")
