"""The measuring pass: forward with each layer's input set aside on disk, then backward. It resumes by layer."""

from dataclasses import asdict

import torch

from m3q.checkpoint.background import background_writer, snapshot
from m3q.checkpoint.work import Store
from m3q.configs.measurement import LayerCosts
from m3q.configs.progress import Progress
from m3q.models.architecture import Architecture
from m3q.models.layer import require_finite_output
from m3q.models.stream import StreamedModel
from m3q.tuning.backward import head_gradient, step_back
from m3q.tuning.curvature import damped, direction_gram

_INPUT = "measure/passing/input-{}.safetensors".format
_GRADIENT = "measure/passing/gradient-{}.safetensors".format  # at the layer's input
_COSTS = "measure/costs-{}.json".format
_METRIC = "measure/metric-{}.safetensors".format


def measure(
    stream: StreamedModel, windows: torch.Tensor, group_size: int | None, seed: int, store: Store, progress: Progress
) -> dict[int, LayerCosts]:
    """Leaves the output metrics in the store. Costs are for integers in groups of `group_size`, if there is one."""
    architecture = stream.model.architecture
    end = architecture.layers
    if not is_measured(store, architecture):
        if not any(store.has(_GRADIENT(index)) for index in range(end + 1)):
            hidden, head = _forward(stream, windows, store, progress), stream.head()
            for number in range(len(hidden)):
                hidden[number] = head_gradient(head, hidden[number], hash((seed, number)) % 2**63)
            store.save_tensor(_GRADIENT(end), hidden)
            del hidden, head
        _backward(stream, group_size, store, progress)
    store.discard("measure/passing")
    return {index: LayerCosts(**store.load_record(_COSTS(index))) for index in architecture.moe_layers if group_size}


def is_measured(store: Store, architecture: Architecture) -> bool:
    return store.has(_METRIC(architecture.moe_layers[0]))


def output_metric(store: Store, layer: int, device: torch.device) -> torch.Tensor | None:
    """`[hidden, hidden]`: how much the final loss minds each direction of error in the layer's output."""
    return store.load_tensor(_METRIC(layer), device) if store.has(_METRIC(layer)) else None


def _forward(stream: StreamedModel, windows: torch.Tensor, store: Store, progress: Progress) -> torch.Tensor:
    layers = stream.model.architecture.layers
    start = max((index for index in range(layers) if store.has(_INPUT(index))), default=0)
    hidden = store.load_tensor(_INPUT(start), stream.device) if start else stream.embed(windows)
    with background_writer() as later:
        for index in progress.track("Measuring, forward", range(start, layers), layers):
            if not store.has(_INPUT(index)):
                later(store.save_tensor, _INPUT(index), snapshot(hidden))
            require_finite_output(stream.layer(index)(hidden), index)
    return hidden


def _backward(stream: StreamedModel, group_size: int | None, store: Store, progress: Progress) -> None:
    first, layers = stream.model.architecture.moe_layers[0], stream.model.architecture.layers
    reached = min(index for index in range(layers + 1) if store.has(_GRADIENT(index)))
    gradient = store.load_tensor(_GRADIENT(reached), stream.device)
    # Fewer tokens give a noisier metric, which is then trusted less.
    damping = 0.6 * (gradient.shape[-1] / gradient.shape[:2].numel()) ** 0.5

    def commit(index: int, metric: torch.Tensor, costs: LayerCosts | None, passed_on: torch.Tensor) -> None:
        if costs:
            store.save_record(_COSTS(index), asdict(costs))
        store.save_tensor(_METRIC(index), metric)
        if index > first:
            store.save_tensor(_GRADIENT(index), passed_on)
        store.discard(_GRADIENT(index + 1))
        store.discard(_INPUT(index))

    with background_writer() as later:
        for index in progress.track("Measuring, backward", range(reached - 1, first - 1, -1), layers - first):
            metric = damped(direction_gram(gradient.flatten(0, 1)), damping).cpu()
            costs = step_back(
                stream.layer(index), store.load_tensor(_INPUT(index), stream.device), gradient, group_size
            )
            require_finite_output(gradient, index)
            later(commit, index, metric, costs, snapshot(gradient))
