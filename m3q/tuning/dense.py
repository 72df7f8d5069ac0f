"""Round a layer's attention, shared-expert and dense MLP matrices."""

from collections.abc import Mapping, Sequence
from types import ModuleType

import torch
from torch import nn

from m3q.configs.effort import Tuning
from m3q.configs.scheme import Scheme
from m3q.models.layer import Layer
from m3q.models.roles import DOWN, Role
from m3q.tuning.curvature import damped, fast_f32_products, gram, with_extra_damping
from m3q.tuning.feedback import round_with_feedback
from m3q.tuning.grids import Rounded, round_to_nearest
from m3q.tuning.tolerance import EXTRA_DAMPINGS, NO_DAMPING, largest_error, strays

_WRITE_TO_RESIDUAL = ("o", DOWN)


def round_dense(
    layer: Layer,
    hidden: torch.Tensor,
    schemes: Mapping[Role, Scheme],
    metric: torch.Tensor,
    tuning: Tuning,
    kernels: ModuleType,
) -> dict[Role, Rounded]:
    # At 8 bits the error is a thousandth of a 3-bit expert's, and not worth a pass.
    moments, rounded = _input_moments(layer, hidden, [role for role in schemes if schemes[role].bits < 8]), {}
    for role, scheme in schemes.items():
        weight = layer.dense_linears[role].get_parameter("weight").detach()
        if role not in moments:
            rounded[role] = round_to_nearest(weight, scheme, kernels)
            continue
        input_metric = damped(moments.pop(role), (weight.shape[1] / hidden.shape[:2].numel()) ** 0.5)
        output_metrics = [metric] if role.part in _WRITE_TO_RESIDUAL else []
        for damping in (NO_DAMPING, *EXTRA_DAMPINGS):
            inputs = [with_extra_damping(input_metric, damping.inputs)]
            outputs = [with_extra_damping(each, damping.outputs) for each in output_metrics]
            with fast_f32_products():
                rounded[role] = round_with_feedback([weight], inputs, outputs, [scheme], tuning, kernels).result(0)
            if not strays(rounded[role].decode(), weight, role.part, largest_error(scheme)):
                break
        else:
            rounded[role] = round_to_nearest(weight, scheme, kernels)
    return rounded


def _input_moments(layer: Layer, hidden: torch.Tensor, roles: Sequence[Role]) -> dict[Role, torch.Tensor]:
    role_of = {layer.dense_linears[role]: role for role in roles}
    moments = {
        role: torch.zeros(2 * linear.get_parameter("weight").shape[1:], device=layer.device)
        for linear, role in role_of.items()
    }

    def record(linear: nn.Module, given: tuple[torch.Tensor, ...]) -> None:
        moments[role_of[linear]] += gram(given[0].flatten(0, -2))

    hooks = [linear.register_forward_pre_hook(record) for linear in role_of]
    for batch in layer.batches(hidden) if roles else ():
        layer.run_batch(batch)
    for hook in hooks:
        hook.remove()
    return {role: layer.team.add_up(moment) for role, moment in moments.items()}
