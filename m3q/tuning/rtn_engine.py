"""`--effort rtn`: round every weight to its nearest code, with no data."""

from m3q.formats.integer import round_to_nearest
from m3q.tuning.task import LayerReport, LayerTask, weight_error


def round_layer(task: LayerTask) -> LayerReport:
    layer, report = task.layer, LayerReport()
    if scheme := task.plan.dense_scheme:
        for role, linear in layer.dense_linears.items():
            task.emit(role, round_to_nearest(linear.get_parameter("weight"), scheme))
    for number, expert in layer.experts():
        decoded = []
        for (role, scheme), weight in zip(task.expert_schemes(number).items(), expert, strict=True):
            task.emit(role, rounded := round_to_nearest(weight, scheme))
            decoded.append(rounded.decode())
        report.weight_error.append(weight_error(expert, tuple(decoded)))
    return report
