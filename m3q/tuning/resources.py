"""Refuse a tuning run that the machine has no room for. Memory needs are estimates."""

from collections.abc import Mapping
from typing import Any

import psutil
import torch

from m3q.checkpoint.disk import require_disk
from m3q.checkpoint.work import WorkFolder
from m3q.configs.recipe import Engine
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.models.stream import compute_dtype
from m3q.tuning.job import TuningJob
from m3q.tuning.m3q_engine import BYTES_PER_GROUP_ELEMENT, experts_at_once
from m3q.tuning.measure import is_measured

_UNCOUNTED_FILES = 1.02  # a vision tower, a draft model and other side files, which the config does not size
_AUTO_ROUND_BYTES_PER_WEIGHT = 18


def require_room(
    job: TuningJob, measured: torch.Tensor, text_bytes: int, work: WorkFolder, settings: Mapping[str, Any]
) -> None:
    """`measured` are the windows of the measuring pass, and `text_bytes` the size of the output's text model."""
    architecture, output_bytes = job.architecture, round(text_bytes * _UNCOUNTED_FILES)
    # The peak comes either while measuring or as the last layer is written.
    peak = output_bytes + 2 * len(job.streams) * _activation_bytes(job, job.windows)
    if len(measured):
        if not (is_measured(work, architecture) and work.earlier_settings() == settings):
            tables = 4 * architecture.vocab_size * architecture.hidden_size
            peak = max(peak, (architecture.layers + 2) * _activation_bytes(job, measured) + tables)
        peak += architecture.layers * architecture.hidden_size**2 * 4  # the output metrics
    require_disk([(work.output, max(peak - work.used_bytes(), 0)), (job.source.folder, job.source.missing_bytes())])
    _require_memory(job, output_bytes // architecture.layers)


def _activation_bytes(job: TuningJob, windows: torch.Tensor) -> int:
    return windows.numel() * job.architecture.hidden_size * compute_dtype(job.device).itemsize


def _require_memory(job: TuningJob, layer_bytes: int) -> None:
    architecture, activations = job.architecture, _activation_bytes(job, job.windows)
    hidden, width = architecture.hidden_size, architecture.expert_width
    way_out = "fewer --samples"
    if job.engine is Engine.AUTO_ROUND:
        tuner, way_out = architecture.experts * 3 * hidden * width * _AUTO_ROUND_BYTES_PER_WEIGHT, "--engine m3q"
    else:
        group = min(experts_at_once(hidden, width), architecture.experts) if job.preset.tuning else 1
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
