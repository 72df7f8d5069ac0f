"""The last pass: quantize the layers in order, each safe on disk before the next is."""

from collections.abc import Mapping
from functools import partial

import torch

from m3q.checkpoint.store import snapshot
from m3q.checkpoint.work import WorkFolder
from m3q.configs.progress import Progress
from m3q.configs.recipe import Engine
from m3q.distributed.store import SharedStore
from m3q.formats.base import Scheme
from m3q.formats.quantizer import Quantized
from m3q.formats.table import PLAIN
from m3q.models.layer import Dispatch, Expert, Layer, require_finite_output
from m3q.models.roles import DOWN, GATE, GATE_UP, UP, Kind, Role
from m3q.models.stream import StreamedModel
from m3q.quantize import auto_round, engine
from m3q.quantize.cache_scales import measure_cache_scales
from m3q.quantize.device import kernels_for, usable_memory
from m3q.quantize.engine import Groups, LayerReport, LayerTask
from m3q.quantize.job import Job
from m3q.quantize.output import Matrix, OutputLayout, Report
from m3q.quantize.sensitivity import output_hessian

_REPORT = "layers/report-{}.json".format  # written last: a layer with a report is finished
_INPUT = "layers/input-{}-{}.safetensors".format
_OTHER_TOKENS = 1024
_ROUTING_TOKENS = 32768

Tensors = dict[str, torch.Tensor]


def quantize_layers(
    job: Job, stream: StreamedModel, store: SharedStore, layout: OutputLayout | None, progress: Progress
) -> list[Report]:
    """Stage each layer's shard, and return every report. Only rank 0 has the layout."""
    count, names = job.architecture.layers, job.streams
    matrices = stream.ranks.broadcast_object(lambda: layout.quantized if layout else {})
    shards = layout.shards[1:] if layout else []
    start = store.ask(lambda work: _first_unfinished(job, layout, work, progress))
    memory = usable_memory(job.device, job.recipe.max_memory)
    on_cpu = job.device.type == "cpu"
    memory //= stream.ranks.local_world_size if on_cpu else 1
    groups, hidden = Groups(job.needs.group_within(memory, on_cpu=on_cpu), progress.say), {}
    for name in names if start < count else ():
        loaded = store.load_tensor(_INPUT(start, name), stream.device) if start else stream.embed(job.windows)
        loaded = loaded.to(stream.dtype)  # the run may have begun on another kind of CPU
        # Tuning does not need the source's stream, and a GPU has no room to spare for it.
        hidden[name] = snapshot(loaded) if name == "source" else loaded
        del loaded

    def commit(work: WorkFolder, index: int, parts: Tensors, report: Report, passed_on: Tensors) -> None:
        work.stage_shard(shards[index], parts)
        for name, tensor in passed_on.items():
            work.save_tensor(_INPUT(index + 1, name), tensor)
        work.save_record(_REPORT(index), report)
        for name in names:
            work.discard(_INPUT(index, name))

    with store.writer() as later:
        for index in progress.track("Tuning" if job.preset.tuning else "Rounding", range(start, count), count):
            layer = stream.layer(index)
            scales = measure_cache_scales(layer, hidden["quantized"]) if index in job.cache_layers else []
            parts, report = _quantize_layer(job, layer, matrices, hidden, store, groups)
            if layout and scales:
                parts |= zip(layout.cache_scales[index], scales, strict=True)
            if names:
                require_finite_output(hidden["quantized"], index)
            passed_on = {name: store.copy_to_write(tensor) for name, tensor in hidden.items() if index + 1 < count}
            later(commit, index, stream.ranks.gather_tensors(parts), report, passed_on)
            del layer, parts, passed_on  # the writer frees them while the next layer is tuned
    return store.ask(lambda work: [work.load_record(_REPORT(index)) for index in range(count)])


def _quantize_layer(
    job: Job, layer: Layer, matrices: Mapping[Role, Matrix], hidden: Tensors, store: SharedStore, groups: Groups
) -> tuple[Tensors, Report]:
    """Advance the streams, which `hidden` holds by name. Returns this rank's packed tensors, on the host."""
    parts: Tensors = {}

    def stored_as(role: Role) -> list[Matrix]:
        """The engines take gate and up as one matrix, which the output may store as two."""
        roles = [role._replace(part=part) for part in (GATE, UP)] if role.part == GATE_UP else []
        return [matrices[role]] if role in matrices else [matrices[each] for each in roles if each in matrices]

    def scheme_of(role: Role) -> Scheme:
        return found[0].scheme if (found := stored_as(role)) else PLAIN

    def emit(role: Role, weight: Quantized) -> None:
        targets = stored_as(role)
        pieces = weight.split(layer.model.shape(role)[0] // len(targets))
        for (module, scheme), piece in zip(targets, pieces, strict=True):
            parts.update({f"{module}.{suffix}": part.cpu() for suffix, part in scheme.format.encode(piece).items()})

    def add_input_scales(dispatch: Dispatch, number: int, expert: Expert) -> None:
        for part, peak in zip((GATE_UP, DOWN), _input_peaks(layer, dispatch, number, expert), strict=True):
            for module, scheme in stored_as(Role(Kind.EXPERT, part, layer.index, number)):
                parts[f"{module}.{scheme.format.input_scale_suffix}"] = scheme.format.input_scale(peak).cpu()

    routing = _round_router(layer, hidden["quantized"]) if job.rounds_routers and layer.has_experts else {}
    task = LayerTask(layer, scheme_of, emit, job.recipe.seed, add_input_scales if job.measures_input_scales else None)
    return parts, _run_engine(job, task, hidden, store, groups).gathered(layer.ranks) | routing


def _run_engine(job: Job, task: LayerTask, hidden: Tensors, store: SharedStore, groups: Groups) -> LayerReport:
    layer, preset, kernels = task.layer, job.preset, kernels_for(job.device)
    if preset.tuning is None:
        return engine.round_layer(task, hidden.get("quantized"), kernels)
    if job.engine is Engine.AUTO_ROUND:
        return auto_round.tune_layer(task, hidden["quantized"], hidden["source"], preset.auto_round_steps)
    is_measured = layer.index >= layer.architecture.moe_layers[0]
    hessian = output_hessian(store, layer.index, layer.device) if is_measured else None
    return engine.tune_layer(task, hidden["quantized"], hidden.get("source"), hessian, preset.tuning, kernels, groups)


def _input_peaks(layer: Layer, dispatch: Dispatch, number: int, expert: Expert) -> tuple[torch.Tensor, torch.Tensor]:
    """The largest input of an expert's gate+up, and of its down.

    Too small an input scale clips, and too large a one costs nothing until it is thousands of times too large. So an
    expert's range is taken over tokens that did not choose it as well, which also gives one that none chose a range.
    """
    inputs, activation = dispatch.inputs, layer.architecture.activation
    others = torch.arange(0, len(inputs), max(len(inputs) // _OTHER_TOKENS, 1), device=inputs.device)
    samples = [others, *(chosen.tokens for chosen in dispatch.assignments[number].pieces())]
    peak_of = partial(torch.linalg.vector_norm, ord=torch.inf)
    peaks = [peak_of(activation(inputs[tokens] @ expert.gate_up.T)) for tokens in samples]
    return dispatch.peak, torch.stack(peaks).max()


def _round_router(layer: Layer, hidden: torch.Tensor) -> dict[str, int]:
    """Round the layer's router weight to BF16, and count the choices that change on the first windows."""
    windows = hidden[: max(_ROUTING_TOKENS // hidden.shape[1], 1)]
    before = layer.run_without_experts(windows.clone())
    weight = layer.router.get_parameter("weight")
    weight.copy_(weight.bfloat16())
    after = layer.run_without_experts(windows.clone())
    assert before and after
    kept = (before.choices.unsqueeze(2) == after.choices.unsqueeze(1)).any(2)
    return {"routing_choices": kept.numel(), "routing_changed": int((~kept).sum())}


def _first_unfinished(job: Job, layout: OutputLayout | None, work: WorkFolder, progress: Progress) -> int:
    assert layout
    count = job.architecture.layers
    finished = (work.has(_REPORT(index)) and work.has_shard(layout.shards[1 + index]) for index in range(count))
    start = next((index for index, whole in enumerate(finished) if not whole), count)
    if 0 < start < count and not all(work.has(_INPUT(start, name)) for name in job.streams):
        progress.say(f"Files of layer {start} in {work.folder} are lost or damaged, so tuning starts again at layer 0.")
        start = 0
    elif start:
        progress.say(f"Going on after layer {start - 1}: {start} of {count} layers were already finished.")
    for index in range(start, count):
        work.discard(_REPORT(index))
    return start
