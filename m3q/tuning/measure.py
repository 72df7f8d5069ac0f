"""The measuring pass: forward with each layer's input set aside on disk, then backward. It resumes by layer."""

from dataclasses import asdict

import torch

from m3q.checkpoint.store import Store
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
    first, end = architecture.moe_layers[0], architecture.layers
    done = store.ask(lambda work: _measured_from(work, architecture, with_costs=bool(group_size)))
    if done > first:
        reached = store.ask(lambda work: next((n for n in range(done, end + 1) if work.has(_GRADIENT(n))), None))
        hidden = _forward(stream, windows, end + 1 if reached is None else reached, store, progress)
        if hidden is not None:
            with store.writer() as later:
                later(Store.save_tensor, _GRADIENT(end), _through_head(stream, hidden, seed))
        del hidden
        _backward(stream, end if reached is None else reached, group_size, store, progress)
    store.ask(lambda work: work.discard("measure/passing"))
    layers = architecture.moe_layers if group_size else ()
    return store.ask(lambda work: {index: LayerCosts(**work.load_record(_COSTS(index))) for index in layers})


def is_measured(store: Store, architecture: Architecture) -> bool:
    return _measured_from(store, architecture, with_costs=False) == architecture.moe_layers[0]


def _measured_from(store: Store, architecture: Architecture, *, with_costs: bool) -> int:
    """The lowest layer from which on all results are there and undamaged."""
    for index in reversed(range(architecture.moe_layers[0], architecture.layers)):
        has_costs = not with_costs or index not in architecture.moe_layers or store.has(_COSTS(index))
        if not has_costs or not store.has(_METRIC(index)):
            return index + 1
    return architecture.moe_layers[0]


def result_names(architecture: Architecture) -> list[str]:
    """What a finished pass with costs leaves in the store."""
    metrics = map(_METRIC, range(architecture.moe_layers[0], architecture.layers))
    return [*map(_COSTS, architecture.moe_layers), *metrics]


def output_metric(store: TeamStore, layer: int, device: torch.device) -> torch.Tensor:
    """`[hidden, hidden]`: how much the final loss minds each direction of error in the layer's output."""
    return store.load_tensor(_METRIC(layer), device)


def _forward(
    stream: StreamedModel, windows: torch.Tensor, count: int, store: TeamStore, progress: Progress
) -> torch.Tensor | None:
    """Save the inputs of the first `count` layers. The head counts as a layer, and its input is returned instead."""
    layers = stream.model.architecture.layers
    saved = store.ask(lambda work: [index for index in range(min(count, layers)) if work.has(_INPUT(index))])
    if not (
        missing := [index for index in range(stream.model.architecture.moe_layers[0], count) if index not in saved]
    ):
        return None
    start = max((index for index in saved if index < missing[0]), default=0)
    hidden = store.load_tensor(_INPUT(start), stream.device) if start else stream.embed(windows)
    with store.writer() as later:
        for index in progress.track("Measuring, forward", range(start, min(missing[-1] + 1, layers)), layers):
            if index not in saved:
                later(Store.save_tensor, _INPUT(index), store.copy_to_write(hidden))
            require_finite_output(stream.layer(index)(hidden), index)
    return hidden if count > layers else None


def _through_head(stream: StreamedModel, hidden: torch.Tensor, seed: int) -> torch.Tensor:
    """In place. Each window has its own seed, so that the result does not depend on the number of ranks."""
    head = stream.head()
    for number in range(len(hidden))[stream.team.rows(len(hidden))]:
        hidden[number] = head_gradient(head, hidden[number], hash((seed, number)) % 2**63)
    return stream.team.fill(hidden)


def _backward(
    stream: StreamedModel, reached: int, group_size: int | None, store: TeamStore, progress: Progress
) -> None:
    first, layers, team = stream.model.architecture.moe_layers[0], stream.model.architecture.layers, stream.team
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
