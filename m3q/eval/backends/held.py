"""A layer that stays in memory, with its integer matrices packed for m3q's kernels."""

from collections.abc import Sequence

import torch

from m3q.formats.integer import IntegerFormat
from m3q.kernels.layers import PackedExperts, PackedLinear, PlainLinear
from m3q.kernels.packed import PackedMatrices
from m3q.models.index import members_of
from m3q.models.layer import Layer
from m3q.models.roles import DOWN, GATE_UP, Kind, Role


class HeldLayer:
    def __init__(self, layer: Layer, is_packed: bool) -> None:
        """It takes the layer over."""
        self._layer, architecture = layer, layer.architecture
        for role, linear in layer.dense_linears.items():
            packed = _packed(layer, [role]) if is_packed else None
            weight = linear.get_parameter("weight")
            linear.forward = PackedLinear(str(role), packed, layer.dtype) if packed else PlainLinear(weight)
            del linear.weight

        self._packed: PackedExperts | None = None
        numbers = list(range(architecture.experts))
        stacks = ([Role(Kind.EXPERT, part, layer.index, n) for n in numbers] for part in (GATE_UP, DOWN))
        # The fused kernels leave no place to round the activations between gate+up and down.
        packs_experts = is_packed and layer.has_experts and not any(layer.expert_roundings)
        gate_up, down = (_packed(layer, roles) if packs_experts else None for roles in stacks)
        if gate_up and down:
            name = f"experts {layer.index}"
            self._packed = PackedExperts(name, gate_up, down, numbers, architecture.activation, layer.dtype)
        self._plain = [] if self._packed else [tuple(map(PlainLinear, expert)) for _, expert in layer.experts()]

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        if not (dispatch := self._layer.run_without_experts(hidden)):
            return hidden
        if self._packed:
            return hidden.add_(self._packed(dispatch.inputs, dispatch.choices, dispatch.weights).view_as(hidden))
        for number in dispatch.chosen_experts():
            self._layer.add_products(hidden, dispatch, number, *self._plain[number])
        return hidden


def _packed(layer: Layer, roles: Sequence[Role]) -> PackedMatrices | None:
    """None unless the kernels can take them all: symmetric integers in one group size, gate and up alike."""
    model = layer.model
    members = [dict.fromkeys(map(model.inventory.holder, members_of(role, 1))) for role in roles]
    weights = [[model.inventory.weights[holder] for holder in holders if holder] for holders in members]
    schemes = [{weight.scheme for weight in stacked} for stacked in weights]
    kinds = {(isinstance(scheme.format, IntegerFormat), scheme.group_size) for each in schemes for scheme in each}
    if any(len(each) > 1 for each in schemes) or len(kinds) > 1 or not min(kinds)[0]:
        return None
    matrices = PackedMatrices(model.shape(roles[0]), [each.pop().bits for each in schemes], min(kinds)[1], layer.device)
    for number, stacked in enumerate(weights):
        words, scales = [], []
        for weight in stacked:
            parts = model.parts(weight, layer.device)
            assert isinstance(weight.format, IntegerFormat)
            if not weight.format.is_symmetric_in_order(parts, weight.shape, weight.scheme):
                return None
            words.append(weight.format.words(parts))
            scales.append(weight.format.group_scales(parts))
        matrices.words_of(number).copy_(torch.cat(words))
        matrices.scales[number] = torch.cat(scales)
    return matrices
