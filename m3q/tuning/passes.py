"""The tuning pass: quantize the layers in order, each safe on disk before the next is."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from m3q.checkpoint.shards import Shard
from m3q.checkpoint.store import snapshot
from m3q.checkpoint.work import WorkFolder
from m3q.configs.progress import Progress
from m3q.configs.recipe import Engine
from m3q.models.layer import Layer, require_finite_output
from m3q.models.stream import StreamedModel
from m3q.tuning import auto_round_engine, m3q_engine, rtn_engine
from m3q.tuning.backend import kernels_for
from m3q.tuning.device import usable_memory
from m3q.tuning.groups import Groups
from m3q.tuning.job import TuningJob
from m3q.tuning.measure import output_metric
from m3q.tuning.task import LayerTask
from m3q.tuning.team_store import TeamStore

_REPORT = "layers/report-{}.json".format  # written last: a layer with a report is finished
_INPUT = "layers/input-{}-{}.safetensors".format

Tensors = dict[str, torch.Tensor]
Report = dict[str, Any]


class TuningPass:
    def __init__(self, job: TuningJob, stream: StreamedModel, store: TeamStore, progress: Progress) -> None:
        self._job, self._stream, self._store, self._progress = job, stream, store, progress
        memory = usable_memory(job.device, job.recipe.max_memory)
        memory //= 1 if job.device.type == "cuda" else stream.team.neighbours
        self._groups = Groups(job.needs.group_within(memory), progress.say)

    def run_engine(self, task: LayerTask, hidden: Tensors) -> Report:
        """Round one layer, and advance the job's streams, which `hidden` holds by name."""
        layer, preset, kernels = task.layer, self._job.preset, kernels_for(self._job.device)
        if preset.tuning is None:
            report = rtn_engine.round_layer(task, hidden.get("quantized"), kernels)
        elif self._job.engine is Engine.AUTO_ROUND:
            report = auto_round_engine.tune_layer(task, hidden["quantized"], hidden["source"], preset.auto_round_steps)
        else:
            is_measured = layer.index >= layer.architecture.moe_layers[0]
            metric = output_metric(self._store, layer.index, layer.device) if is_measured else None
            streams = hidden["quantized"], hidden.get("source")
            report = m3q_engine.tune_layer(task, *streams, metric, preset.tuning, kernels, self._groups)
        return report.of_team(layer.team)

    def run(
        self, shards: Mapping[int | None, Shard], quantize_layer: Callable[[Layer, Tensors], tuple[Tensors, Report]]
    ) -> list[Report]:
        """`quantize_layer` advances the streams, and returns what the layer's shard lacks. Returns every report."""
        job, stream, store = self._job, self._stream, self._store
        count, names = job.architecture.layers, job.streams
        start = store.ask(lambda work: _first_unfinished(job, shards, work, self._progress))
        hidden = {}
        for name in names if start < count else ():
            loaded = store.load_tensor(_INPUT(start, name), stream.device) if start else stream.embed(job.windows)
            # Tuning does not need the source's stream, and a GPU has no room to spare for it.
            hidden[name] = snapshot(loaded) if name == "source" else loaded
            del loaded

        def commit(work: WorkFolder, index: int, packed: Tensors, report: Report, passed_on: Tensors) -> None:
            work.stage_shard(shards[index], packed)
            for name, tensor in passed_on.items():
                work.save_tensor(_INPUT(index + 1, name), tensor)
            work.save_record(_REPORT(index), report)
            for name in names:
                work.discard(_INPUT(index, name))

        with store.writer() as later:
            for index in self._progress.track(
                "Tuning" if job.preset.tuning else "Rounding", range(start, count), count
            ):
                packed, report = quantize_layer(stream.layer(index), hidden)
                if names:
                    require_finite_output(hidden["quantized"], index)
                passed_on = {name: store.copy_to_write(tensor) for name, tensor in hidden.items() if index + 1 < count}
                later(commit, index, stream.team.collected(packed), report, passed_on)
                del packed, passed_on  # the writer frees them while the next layer is tuned
        return store.ask(lambda work: [work.load_record(_REPORT(index)) for index in range(count)])


def _first_unfinished(job: TuningJob, shards: Mapping[int | None, Shard], work: WorkFolder, progress: Progress) -> int:
    count = job.architecture.layers
    finished = (work.has(_REPORT(index)) and work.has_shard(shards[index]) for index in range(count))
    start = next((index for index, whole in enumerate(finished) if not whole), count)
    if 0 < start < count and not all(work.has(_INPUT(start, name)) for name in job.streams):
        progress.say(
            f"Files of layer {start} are gone from {work.folder}, or damaged, so tuning starts again at layer 0."
        )
        start = 0
    elif start:
        progress.say(f"Going on after layer {start - 1}: {start} of {count} layers were already finished.")
    for index in range(start, count):
        work.discard(_REPORT(index))
    return start
