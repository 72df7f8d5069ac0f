"""The tuning pass: quantize the layers in order, each safe on disk before the next is."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch

from m3q.checkpoint.background import background_writer, snapshot
from m3q.checkpoint.work import WorkFolder
from m3q.configs.recipe import Engine
from m3q.formats.integer import QuantizedWeight
from m3q.models.layer import Layer, require_finite_output
from m3q.models.roles import Role
from m3q.models.stream import StreamedModel
from m3q.quantize.job import Job
from m3q.quantize.measure import output_metric
from m3q.quantize.output import Output
from m3q.quantize.progress import Progress
from m3q.tuning import auto_round_engine, m3q_engine, rtn_engine
from m3q.tuning.backend import kernels_for
from m3q.tuning.task import LayerReport, LayerTask

_REPORT = "layers/report-{}.json".format  # written last: a layer with a report is finished
_INPUT = "layers/input-{}-{}.safetensors".format


def quantize_layers(
    job: Job, stream: StreamedModel, output: Output, work: WorkFolder, progress: Progress
) -> list[dict[str, Any]]:
    """Returns every layer's report."""
    recipe, preset, count, names = job.recipe, job.preset, job.architecture.layers, job.streams
    start = _first_unfinished(job, output, work, progress)
    hidden = {}
    for name in names if start < count else ():
        loaded = work.load_tensor(_INPUT(start, name), stream.device) if start else stream.embed(job.windows)
        # Tuning does not need the source's stream, and a GPU has no room to spare for it.
        hidden[name] = snapshot(loaded) if name == "source" else loaded
        del loaded

    def quantize_layer(layer: Layer) -> tuple[dict[str, torch.Tensor], LayerReport]:
        packed: dict[str, torch.Tensor] = {}

        def emit(role: Role, weight: QuantizedWeight) -> None:
            packed.update(output.pack(role, weight))

        task = LayerTask(layer, output.plan, emit, recipe.seed)
        if preset.tuning is None:
            return packed, rtn_engine.round_layer(task)
        if recipe.engine is Engine.AUTO_ROUND:
            report = auto_round_engine.tune_layer(task, hidden["quantized"], hidden["source"], preset.auto_round_steps)
        else:
            metric = output_metric(work, layer.index, layer.device)
            report = m3q_engine.tune_layer(
                task, hidden["quantized"], hidden.get("source"), metric, preset.tuning, kernels_for(layer.device)
            )
        require_finite_output(hidden["quantized"], layer.index)
        return packed, report

    def commit(
        index: int,
        packed: Mapping[str, torch.Tensor],
        report: LayerReport,
        passed_on: Mapping[str, torch.Tensor],
    ) -> None:
        output.write_shard(work.staged, index, packed)
        for name, tensor in passed_on.items():
            work.save_tensor(_INPUT(index + 1, name), tensor)
        work.save_record(_REPORT(index), asdict(report))
        for name in names:
            work.discard(_INPUT(index, name))

    with background_writer() as later:
        for index in progress.track("Tuning" if names else "Rounding", range(start, count), count):
            later(
                commit,
                index,
                *quantize_layer(stream.layer(index)),
                {name: snapshot(tensor) for name, tensor in hidden.items() if index + 1 < count},
            )
    return [work.load_record(_REPORT(index)) for index in range(count)]


def _first_unfinished(job: Job, output: Output, work: WorkFolder, progress: Progress) -> int:
    count = job.architecture.layers
    finished = (work.has(_REPORT(index)) and output.has_shard(work.staged, index) for index in range(count))
    start = next((index for index, whole in enumerate(finished) if not whole), count)
    if 0 < start < count and not all(work.has(_INPUT(start, name)) for name in job.streams):
        progress.say(f"Files of layer {start} are gone from {work.folder}, so tuning starts again at layer 0.")
        start = 0
    elif start:
        progress.say(f"Going on after layer {start - 1}: {start} of {count} layers were already finished.")
    for index in range(start, count):
        work.discard(_REPORT(index))
    return start
