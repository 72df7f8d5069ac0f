"""m3q's own tuner, for one layer."""

from collections.abc import Sequence
from types import ModuleType

import torch

from m3q.configs.effort import Tuning
from m3q.models.layer import Dispatch, Expert, Layer
from m3q.tuning.dense import round_dense
from m3q.tuning.drift import Drift
from m3q.tuning.experts import ExpertJob, ExpertTuner, TunedExpert
from m3q.tuning.groups import Groups
from m3q.tuning.samples import Sample
from m3q.tuning.task import LayerReport, LayerTask, weight_error


def tune_layer(
    task: LayerTask,
    hidden: torch.Tensor,
    reference: torch.Tensor | None,
    metric: torch.Tensor | None,
    tuning: Tuning,
    kernels: ModuleType,
    groups: Groups,
) -> LayerReport:
    """`hidden` comes from the quantized layers and `reference`, on the host, from the source's. Both advance."""
    layer = task.layer
    if metric is None:
        metric = torch.eye(hidden.shape[-1], device=layer.device)
    before_experts = None if reference is None else _advance_source(layer, reference)
    for role, weight in round_dense(layer, hidden, task.dense_schemes, metric, tuning, kernels).items():
        layer.dense_linears[role].get_parameter("weight").copy_(weight.decode())
        task.emit(role, weight)
    dispatch = layer.run_without_experts(hidden)
    if dispatch is None:
        return LayerReport()

    drift = None
    if before_experts is not None:
        drift = Drift(before_experts.sub_(hidden).flatten(0, 1), metric, layer.team, dispatch.experts)
    report = LayerReport(tokens=dispatch.token_counts())
    tuner = ExpertTuner(dispatch.inputs, layer.architecture.activation, metric, tuning, kernels)

    def tune(group: Sequence[tuple[int, Expert]]) -> list[TunedExpert]:
        return tuner.tune([_job(task, dispatch, *member) for member in group], drift)

    with layer.team.adding_to(hidden):
        for (number, source), tuned in groups.map(tune, layer.experts(layer.own_experts(dispatch))):
            for role, weight in zip(task.expert_schemes(number), (tuned.gate_up, tuned.down), strict=True):
                task.emit(role, weight)
            rounded = Expert(tuned.gate_up.decode(layer.dtype), tuned.down.decode(layer.dtype))
            task.apply_expert(hidden, dispatch, number, rounded)
            report.errors[number] = {
                "weight_error": weight_error(source, rounded),
                "output_error": tuned.error,
                "output_error_before_descent": tuned.error_before_descent,
            }
    return report


def _advance_source(layer: Layer, reference: torch.Tensor) -> torch.Tensor:
    """Run the unquantized layer. Returns its output less the routed experts' share."""
    hidden = reference.to(layer.device)
    dispatch = layer.run_without_experts(hidden)
    before_experts = hidden.clone()
    if dispatch:
        layer.add_experts(hidden, dispatch)
    reference.copy_(hidden)
    return before_experts


def _job(task: LayerTask, dispatch: Dispatch, number: int, source: Expert) -> ExpertJob:
    # A seed for each expert, so that its result does not depend on how experts are grouped.
    seed = hash((task.seed, task.layer.index, number)) % 2**63
    sample = Sample.draw(dispatch.assignments[number], len(dispatch.inputs), seed)
    return ExpertJob(source, sample, *task.expert_schemes(number).values())
