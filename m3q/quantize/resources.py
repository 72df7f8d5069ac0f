"""Refuse a run that the machine has no room for, from the config and the headers."""

import sys

import psutil

from m3q.checkpoint.range_cache import check_capacity, clear_leftovers
from m3q.checkpoint.writer import require_disk
from m3q.configs.progress import Progress
from m3q.configs.recipe import Engine
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.quantize.device import usable_memory
from m3q.quantize.job import Job
from m3q.quantize.output import Output
from m3q.quantize.sensitivity import is_measured


def require_room(job: Job, output_bytes: int, output: Output, progress: Progress, reserved_bytes: int = 0) -> None:
    """`reserved_bytes` of the output's disk will be taken before this run starts."""
    _require_disk(job, output_bytes, output, progress, reserved_bytes)
    is_gpu, cap = job.device.type == "cuda", job.recipe.max_memory
    working, host = job.needs.working(1), job.needs.host(output_bytes, is_gpu)
    free = psutil.virtual_memory().available
    needs = [("GPU memory" if is_gpu else "memory", working + (0 if is_gpu else host), usable_memory(job.device, cap))]
    needs.append(("host memory", job.recipe.ranks_here * (host + (0 if is_gpu else working)), free))
    for kind, needed, free in needs:
        if needed > free:
            way_out = "--engine m3q" if job.engine is Engine.AUTO_ROUND else "fewer --samples"
            raise InputError(
                f"This run needs about {size_text(needed)} of {kind}, and {size_text(free)} is free. "
                f"{'Raise --max-memory' if cap else 'Stop other jobs'}, or use {way_out}."
            )


def _require_disk(job: Job, output_bytes: int, output: Output, progress: Progress, reserved_bytes: int) -> None:
    source, max_disk, work, index = job.source, job.recipe.max_disk, output.work, output.index
    if source.revision:
        clear_leftovers(source)
    if max_disk and source.is_complete():
        progress.say(f"{source.name} is on the disk already, so --max-disk has no effect.")
    elif max_disk:
        check_capacity(max_disk, index.specs, len(index.architecture.moe_layers), job.recipe.ranks_here, progress)
    has_measured = work.can_resume(output.identity) and is_measured(work, job.architecture)
    peak = job.needs.disk(output_bytes, job.measured_windows.numel(), has_measured)
    download = min(source.missing_bytes(), max_disk or sys.maxsize)
    try:
        require_disk([(work.output, reserved_bytes + max(peak - work.used_bytes(), 0)), (source.folder, download)])
    except InputError as error:
        way_out = f" {size_text(download)} is the source's: --max-disk limits that." if download else ""
        raise InputError(f"{error}{way_out}") from error
