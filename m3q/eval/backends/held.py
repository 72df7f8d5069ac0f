"""A layer that stays in memory. Matrices in a format that m3q's plugin serves may stay quantized."""

from collections.abc import Sequence

import torch

from m3q.formats.base import Scheme
from m3q.formats.table import PLAIN
from m3q.kernels.holders import Holder, WeightShard, holder_type
from m3q.kernels.layers import PackedExperts, PlainLinear
from m3q.models.index import members_of
from m3q.models.layer import Layer
from m3q.models.roles import DOWN, GATE_UP, Kind, Role


class HeldLayer:
    def __init__(self, layer: Layer, is_packed: bool) -> None:
        """`layer` loses its dense weights, and must not be called afterwards."""
        self._layer, architecture = layer, layer.architecture
        for role, linear in layer.dense_linears.items():
            holder = _filled_holder(layer, [role]) if is_packed else None
            linear.forward = holder.linear(str(role)) if holder else PlainLinear(linear.get_parameter("weight"))
            del linear.weight

        self._packed: PackedExperts | None = None
        numbers = list(range(architecture.experts))
        stacks = ([Role(Kind.EXPERT, part, layer.index, n) for n in numbers] for part in (GATE_UP, DOWN))
        # The fused kernels leave no place to round the activations between gate+up and down.
        packs_experts = is_packed and layer.has_experts and not any(layer.expert_roundings)
        gate_up, down = (_filled_holder(layer, roles) if packs_experts else None for roles in stacks)
        if gate_up and down and type(gate_up) is type(down):
            self._packed = gate_up.experts(f"experts {layer.index}", down, numbers, architecture.activation)
        self._plain = [] if self._packed else [tuple(map(PlainLinear, expert)) for _, expert in layer.experts()]

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        if not (dispatch := self._layer.run_without_experts(hidden)):
            return hidden
        if self._packed:
            return hidden.add_(self._packed(dispatch.inputs, dispatch.choices, dispatch.weights).view_as(hidden))
        for number in dispatch.chosen_experts():
            self._layer.add_products(hidden, dispatch, number, *self._plain[number])
        return hidden


def can_stay_packed(scheme: Scheme) -> bool:
    return scheme != PLAIN and holder_type(scheme) is not None


def _filled_holder(layer: Layer, roles: Sequence[Role]) -> Holder | None:
    """Read these matrices into one holder. None if they must be decoded instead, as asymmetric integers must."""
    model = layer.model
    stored_as = [dict.fromkeys(map(model.inventory.holder, members_of(role, 1))) for role in roles]
    weights = [[model.inventory.weights[role] for role in stack if role] for stack in stored_as]
    schemes = {weight.scheme for stack in weights for weight in stack}
    kind, *others = {holder_type(scheme) if can_stay_packed(scheme) else None for scheme in schemes}
    if not kind or others or any(len({weight.scheme.bits for weight in stack}) > 1 for stack in weights):
        return None
    stacks = [{WeightShard.whole(weight.shape, weight.scheme): weight for weight in stack} for stack in weights]
    holder = kind([list(stack) for stack in stacks], layer.dtype, layer.device)
    for shard, weight in (item for stack in stacks for item in stack.items()):
        for suffix, part in model.parts(weight, layer.device).items():
            fault = weight.format.part_fault(suffix, part, weight.shape, weight.scheme)
            if fault and fault not in weight.format.mendable_faults:
                return None
            holder.put(shard, suffix, part)
        if any(holder.faults(shard).values()):
            return None
    return holder
