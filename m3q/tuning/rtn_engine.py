"""`--effort rtn`: round every weight to its nearest code, with no data."""

from types import ModuleType

import torch

from m3q.models.layer import Expert
from m3q.tuning.grids import round_to_nearest
from m3q.tuning.task import LayerReport, LayerTask, weight_error


def round_layer(task: LayerTask, hidden: torch.Tensor | None, kernels: ModuleType) -> LayerReport:
    """`hidden` plays no part in the rounding. It advances through the rounded layer, for the task to watch."""
    layer, report = task.layer, LayerReport()
    for role, scheme in task.dense_schemes.items():
        task.emit(role, round_to_nearest(layer.dense_linears[role].get_parameter("weight"), scheme, kernels))
    dispatch = None if hidden is None else layer.run_without_experts(hidden)
    with layer.team.adding_to(hidden):
        for number, source in layer.experts(layer.own_experts(dispatch)):
            decoded = []
            for (role, scheme), weight in zip(task.expert_schemes(number).items(), source, strict=True):
                task.emit(role, rounded := round_to_nearest(weight, scheme, kernels))
                decoded.append(rounded.decode(layer.dtype))
            report.errors[number] = {"weight_error": weight_error(source, tuple(decoded))}
            if hidden is not None and dispatch:
                task.apply_expert(hidden, dispatch, number, Expert(*decoded))
    report.tokens = dispatch.token_counts() if dispatch else []
    return report
