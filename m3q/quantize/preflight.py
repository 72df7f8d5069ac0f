"""Refuse a run that cannot finish. Sizes come from the config alone, and memory needs are estimates."""

import math
import shutil
from collections import Counter
from pathlib import Path

import psutil
import torch

from m3q.checkpoint.work import WorkFolder
from m3q.configs.manifest import PLAN_FILE
from m3q.configs.recipe import Engine
from m3q.configs.scheme import GROUP_SIZES
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.formats import gptq
from m3q.formats.spec import Shape
from m3q.models.model import Model
from m3q.models.stream import compute_dtype
from m3q.quantize.job import Job
from m3q.quantize.output import packed_schemes
from m3q.tuning.m3q_engine import BYTES_PER_GROUP_ELEMENT, experts_at_once

_UNCOUNTED_FILES = 1.02  # a vision tower, a draft model and other side files, which the config does not size
_AUTO_ROUND_BYTES_PER_WEIGHT = 18


def require_feasible(job: Job, work: WorkFolder) -> None:
    output_bytes = _output_bytes(job)
    _require_disk(job, work, output_bytes)
    _require_memory(job, output_bytes // job.architecture.layers)


def require_unpacked(model: Model) -> None:
    for weight in model.inventory.weights.values():
        if isinstance(weight.storage, gptq.Gptq):
            raise InputError(
                f"{weight.module} is already packed as integers, and rounding twice adds the errors up. "
                "Quantize the original checkpoint."
            )


def _output_bytes(job: Job) -> int:
    schemes, total = packed_schemes(job.architecture, job.plan()), 0
    for role, shape in job.architecture.shapes().items():
        if scheme := schemes.get(role):
            _require_packable(f"The {role.kind} {role.part} matrix of layer {role.layer}", shape, scheme.group_size)
            total += sum(spec.nbytes for spec in gptq.layout(shape, scheme).values())
        else:
            total += 2 * math.prod(shape)
    return round(total * _UNCOUNTED_FILES)


def _require_packable(name: str, shape: Shape, group_size: int) -> None:
    rows, columns = shape
    if rows % 32 or columns % group_size:
        working = [size for size in GROUP_SIZES if not columns % size and not rows % 32]
        way_out = f"Use --group-size {working[-1]}." if working else "Both sides must be multiples of 32."
        raise InputError(f"{name} is {rows} × {columns}, which does not pack in groups of {group_size}. {way_out}")


def _activation_bytes(job: Job, windows: torch.Tensor) -> int:
    return windows.numel() * job.architecture.hidden_size * compute_dtype(job.device).itemsize


def _require_disk(job: Job, work: WorkFolder, output_bytes: int) -> None:
    """The peak comes either while measuring or as the last layer is written."""
    architecture, measured = job.architecture, _activation_bytes(job, job.measured_windows)
    peak = output_bytes + 2 * len(job.streams) * _activation_bytes(job, job.windows)
    if not (work.has(PLAN_FILE) and work.earlier_settings() == job.settings):
        tables = 4 * architecture.vocab_size * architecture.hidden_size
        peak = max(peak, (architecture.layers + 2) * measured + tables)
    if measured:
        peak += architecture.layers * architecture.hidden_size**2 * 4  # the output metrics

    wanted = ((work.output, max(peak - work.used_bytes(), 0)), (job.source.folder, job.source.missing_bytes()))
    by_disk: Counter[int] = Counter()
    for folder, size in wanted:
        by_disk[_disk_of(folder)] += size
    for folder, _ in wanted:
        needed, free = by_disk[_disk_of(folder)], shutil.disk_usage(folder).free
        if needed > free:
            raise InputError(
                f"This run needs {size_text(needed)} more on the disk of {folder}, and {size_text(free)} is free. "
                "Free some space outside the output folder, or use another disk (-o, or HF_HOME for downloads)."
            )


def _disk_of(folder: Path) -> int:
    return folder.stat().st_dev


def _require_memory(job: Job, layer_bytes: int) -> None:
    architecture, activations = job.architecture, _activation_bytes(job, job.windows)
    hidden, width = architecture.hidden_size, architecture.expert_width
    way_out = "fewer --samples"
    if job.recipe.engine is Engine.AUTO_ROUND:
        tuner, way_out = architecture.experts * 3 * hidden * width * _AUTO_ROUND_BYTES_PER_WEIGHT, "--engine m3q"
    else:
        group = min(experts_at_once(hidden, width), architecture.experts) if job.streams else 1
        tuner = group * max(hidden, 2 * width) ** 2 * BYTES_PER_GROUP_ELEMENT
    head = architecture.vocab_size * hidden * compute_dtype(job.device).itemsize
    working = (2 + len(job.streams)) * activations + max(tuner, head)
    writing = 2 * layer_bytes + len(job.streams) * activations

    host_free = psutil.virtual_memory().available
    needs = [("memory", working + writing, host_free)]
    if job.device.type == "cuda":
        gpu_free = torch.cuda.mem_get_info(job.device)[0] + torch.cuda.memory_reserved(job.device)
        needs = [("GPU memory", working, gpu_free), ("host memory", writing + 2 * activations, host_free)]
    for kind, needed, free in needs:
        if needed > free:
            raise InputError(
                f"This run needs about {size_text(needed)} of {kind}, and {size_text(free)} is free. "
                f"Stop other jobs, or use {way_out}."
            )
