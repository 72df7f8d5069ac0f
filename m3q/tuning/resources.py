"""Refuse a tuning run that the machine has no room for."""

import sys

import psutil
import torch

from m3q.checkpoint.disk import require_disk
from m3q.checkpoint.work import Identity, WorkFolder
from m3q.configs.recipe import Engine
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.tuning.device import usable_memory
from m3q.tuning.job import TuningJob
from m3q.tuning.measure import is_measured


def require_room(
    job: TuningJob,
    measured: torch.Tensor,
    output_bytes: int,
    work: WorkFolder,
    run: Identity,
    max_disk: int | None = None,
    ranks: int = 1,
) -> None:
    """`measured` are the windows of the measuring pass, and `ranks` those on this machine."""
    has_measured = work.can_resume(run) and is_measured(work, job.architecture)
    peak = job.needs.disk(output_bytes, measured.numel(), has_measured)
    download = min(job.source.missing_bytes(), max_disk or sys.maxsize)
    try:
        require_disk([(work.output, max(peak - work.used_bytes(), 0)), (job.source.folder, download)])
    except InputError as error:
        way_out = f" {size_text(download)} is the source's: `quantize --max-disk` limits that." if download else ""
        raise InputError(f"{error}{way_out}") from error

    is_gpu, cap = job.device.type == "cuda", job.recipe.max_memory
    working, host = job.needs.working(1), job.needs.host(output_bytes, is_gpu)
    free = psutil.virtual_memory().available
    needs = [("GPU memory" if is_gpu else "memory", working + (0 if is_gpu else host), usable_memory(job.device, cap))]
    needs.append(("host memory", ranks * (host + (0 if is_gpu else working)), free))
    for kind, needed, free in needs:
        if needed > free:
            way_out = "--engine m3q" if job.engine is Engine.AUTO_ROUND else "fewer --samples"
            raise InputError(
                f"This run needs about {size_text(needed)} of {kind}, and {size_text(free)} is free. "
                f"{'Raise --max-memory' if cap else 'Stop other jobs'}, or use {way_out}."
            )
