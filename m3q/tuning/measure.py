"""The measuring pass: forward with each layer's input set aside on disk, then backward. It resumes by layer."""

from collections.abc import Callable
from dataclasses import asdict

import torch

from m3q.checkpoint.work import Store
from m3q.configs.measurement import LayerCosts
from m3q.configs.progress import Progress
from m3q.models.architecture import Architecture
from m3q.models.layer import require_finite_output
from m3q.models.stream import StreamedModel
from m3q.tuning.backward import head_gradient, step_back
from m3q.tuning.curvature import damped, direction_gram
from m3q.tuning.team_store import TeamStore

_INPUT = "measure/passing/input-{}.safetensors".format
_GRADIENT = "measure/passing/gradient-{}.safetensors".format  # at the layer's input
_COSTS = "measure/costs-{}.json".format
_METRIC = "measure/metric-{}.safetensors".format


def measure(
    stream: StreamedModel,
    windows: torch.Tensor,
    group_size: int | None,
    seed: int,
    store: TeamStore,
    progress: Progress,
) -> dict[int, LayerCosts]:
    """Leaves the output metrics in the store. Costs are for integers in groups of `group_size`, if there is one."""
    architecture = stream.model.architecture
    end = architecture.layers
    if not store.ask(lambda work: is_measured(work, architecture)):
        if not _saved(store, _GRADIENT, end):
            gradient = _through_head(stream, _forward(stream, windows, store, progress), seed)
            with store.writer() as later:
                later(Store.save_tensor, _GRADIENT(end), gradient)
            del gradient
        _backward(stream, group_size, store, progress)
    store.ask(lambda work: work.discard("measure/passing"))
    layers = architecture.moe_layers if group_size else ()
    return store.ask(lambda work: {index: LayerCosts(**work.load_record(_COSTS(index))) for index in layers})


def is_measured(store: Store, architecture: Architecture) -> bool:
    return store.has(_METRIC(architecture.moe_layers[0]))


def result_names(architecture: Architecture) -> list[str]:
    """What a finished pass with costs leaves in the store. The last is the one that marks it finished."""
    metrics = [_METRIC(index) for index in reversed(range(architecture.moe_layers[0], architecture.layers))]
    return [*map(_COSTS, architecture.moe_layers), *metrics]


def output_metric(store: TeamStore, layer: int, device: torch.device) -> torch.Tensor | None:
    """`[hidden, hidden]`: how much the final loss minds each direction of error in the layer's output."""
    return store.load_tensor(_METRIC(layer), device) if store.has(_METRIC(layer)) else None


def _saved(store: TeamStore, name_of: Callable[[int], str], last: int) -> list[int]:
    return store.ask(lambda work: [index for index in range(last + 1) if work.has(name_of(index))])


def _forward(stream: StreamedModel, windows: torch.Tensor, store: TeamStore, progress: Progress) -> torch.Tensor:
    layers = stream.model.architecture.layers
    saved = _saved(store, _INPUT, layers - 1)
    start = max(saved, default=0)
    hidden = store.load_tensor(_INPUT(start), stream.device) if start else stream.embed(windows)
    with store.writer() as later:
        for index in progress.track("Measuring, forward", range(start, layers), layers):
            if index not in saved:
                later(Store.save_tensor, _INPUT(index), store.copy_to_write(hidden))
            require_finite_output(stream.layer(index)(hidden), index)
    return hidden


def _through_head(stream: StreamedModel, hidden: torch.Tensor, seed: int) -> torch.Tensor:
    """In place. Each window has its own seed, so that the result does not depend on the number of ranks."""
    head = stream.head()
    for number in range(len(hidden))[stream.team.rows(len(hidden))]:
        hidden[number] = head_gradient(head, hidden[number], hash((seed, number)) % 2**63)
    return stream.team.fill(hidden)


def _backward(stream: StreamedModel, group_size: int | None, store: TeamStore, progress: Progress) -> None:
    first, layers, team = stream.model.architecture.moe_layers[0], stream.model.architecture.layers, stream.team
    reached = min(_saved(store, _GRADIENT, layers))
    gradient = store.load_tensor(_GRADIENT(reached), stream.device)
    # Fewer tokens give a noisier metric, which is then trusted less.
    damping = 0.6 * (gradient.shape[-1] / gradient.shape[:2].numel()) ** 0.5

    def commit(
        work: Store, index: int, metric: torch.Tensor, costs: LayerCosts | None, passed_on: torch.Tensor
    ) -> None:
        if costs:
            work.save_record(_COSTS(index), asdict(costs))
        work.save_tensor(_METRIC(index), metric)
        if index > first:
            work.save_tensor(_GRADIENT(index), passed_on)
        work.discard(_GRADIENT(index + 1))
        work.discard(_INPUT(index))

    with store.writer() as later:
        for index in progress.track("Measuring, backward", range(reached - 1, first - 1, -1), layers - first):
            metric = damped(team.add_up(direction_gram(team.own(gradient).flatten(0, 1))), damping).cpu()
            layer = stream.layer(index, then=index - 1)
            costs = step_back(layer, store.load_tensor(_INPUT(index), stream.device), gradient, group_size)
            require_finite_output(gradient, index)
            later(commit, index, metric, costs, store.copy_to_write(gradient))
