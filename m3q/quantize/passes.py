"""The part of `quantize` that every rank runs: measure, take the leader's plan, and tune."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from m3q.checkpoint.spool import spooled
from m3q.configs.measurement import LayerCosts
from m3q.configs.plan import Plan
from m3q.configs.progress import Progress
from m3q.errors import InputError
from m3q.models.layer import Layer
from m3q.models.model import Model
from m3q.models.planned import planned_scheme
from m3q.models.stream import StreamedModel
from m3q.quantize.output import Output
from m3q.ranks.team import Team
from m3q.tuning.device import limited_memory, named_device
from m3q.tuning.job import TuningJob
from m3q.tuning.measure import measure
from m3q.tuning.passes import Report, Tensors, TuningPass
from m3q.tuning.task import LayerTask
from m3q.tuning.team_store import TeamStore


@dataclass(frozen=True)
class Order:
    """What the leader tells the other ranks. They need no flags, data or output folder of their own."""

    tuning: TuningJob
    fingerprint: str
    measured_windows: torch.Tensor
    group_size: int
    max_disk: int | None

    def on_this_rank(self, device_name: str) -> "Order":
        source, device = self.tuning.source.on_this_machine(), named_device(device_name)
        if source.fingerprint() != self.fingerprint:
            raise InputError(f"{source.name} differs from the leader's. Give every machine the same files.")
        if device.type != self.tuning.device.type:
            raise InputError(f"It runs on {device}, and the leader on {self.tuning.device}. Give all ranks one kind.")
        return replace(self, tuning=replace(self.tuning, source=source, device=device))

    @contextmanager
    def streamed(self, team: Team) -> Iterator[StreamedModel]:
        tuning, team = self.tuning, replace(team.on(self.tuning.device), has_fixed_shares=self.max_disk is not None)
        capacity = self.max_disk and self.max_disk // team.neighbours
        with limited_memory(tuning.device, tuning.recipe.max_memory), spooled(tuning.source, capacity) as checkpoint:
            model = Model.of(checkpoint, tuning.source.adapter)
            yield StreamedModel(model, tuning.windows.shape[1], tuning.device, team=team)


def run_passes(
    order: Order,
    stream: StreamedModel,
    store: TeamStore,
    settle: Callable[[dict[int, LayerCosts] | None], Plan],
    progress: Progress,
) -> tuple[Output, dict[int, LayerCosts] | None, list[Report]]:
    """`settle` is called on the leader alone."""
    windows, seed = order.measured_windows, order.tuning.recipe.seed
    costs = measure(stream, windows, order.group_size, seed, store, progress) if len(windows) else None
    output = Output(stream.model, stream.team.told(lambda: settle(costs)))
    tuning_pass = TuningPass(order.tuning, stream, store, progress)

    def quantize_layer(layer: Layer, hidden: Tensors) -> tuple[Tensors, Report]:
        packed: Tensors = {}
        task = LayerTask(layer, partial(planned_scheme, output.plan), partial(output.pack, packed), seed)
        return packed, tuning_pass.run_engine(task, hidden)

    return output, costs, tuning_pass.run(output.shards, quantize_layer)
