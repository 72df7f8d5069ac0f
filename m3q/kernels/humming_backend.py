"""Humming, vLLM's library of 2- to 8-bit kernels. It takes one width at a time, so experts are grouped by theirs."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from m3q.kernels.packed import PackedMatrices
from m3q.kernels.routing import Tasks, activate, group_slots, sum_slots
from m3q.models.activation import Activation

_INDEXED = json.dumps({"gemm_type": "indexed"})


def obstacle(matrices: PackedMatrices) -> str | None:
    return "it needs multiples of 128 × 128" if matrices.rows % 128 or matrices.columns % 128 else None


def _layer(matrices: PackedMatrices, members: Sequence[int] | None, dtype: torch.dtype) -> Any:
    """For some experts of one width, or with None, for a plain linear layer."""
    numbers = list(members or [0])
    weights = {"dtype": f"uint{matrices.widths[numbers[0]]}", "group_size": matrices.group_size}
    with matrices.words.device:
        layer = HummingLayer(
            matrices.rows, matrices.columns, weights, num_experts=members and len(members), torch_dtype=dtype
        )
    for place, number in enumerate(numbers):
        layer.weight.data.view(len(numbers), matrices.rows, -1)[place] = matrices.words_of(number)
    layer.weight_scale.data.copy_(matrices.scales[numbers].view(layer.weight_scale.shape))
    layer.transform()
    return layer


class _WidthGroup:
    def __init__(self, matrices: PackedMatrices, bits: int, local_of: torch.Tensor, dtype: torch.dtype) -> None:
        self.members = [number for number, width in enumerate(matrices.widths) if width == bits]
        places = [self.members.index(local) if local in self.members else -1 for local in local_of.tolist()]
        self.local_of = local_of.new_tensor(places)
        self.layer = _layer(matrices, self.members, dtype)
        self._tunings = get_heuristics_config(self.layer.humming_config, gemm_type="indexed")

    def multiply(self, inputs: torch.Tensor, ids: torch.Tensor, outputs: torch.Tensor, known: dict[Any, Tasks]) -> None:
        """Fills this group's rows of `outputs`. `known` keeps the tasks, which down can often share with gate+up."""
        expected = max(ids.numel() * len(self.members) // len(self.local_of), 1)
        tuning = next(tuning for low, high, tuning in self._tunings if low < expected <= high)
        size = tuning["block_shape"][0]
        if (key := (size, *self.members)) not in known:
            known[key] = group_slots(ids, self.local_of, len(self.members), size, inputs.dtype)
        self.layer(
            inputs,
            outputs,
            **dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), known[key], strict=True)),
            top_k=ids.numel() // len(inputs),
            valid_shape_m=expected,
            compute_config=_INDEXED,
            tuning_config=json.dumps(tuning),
        )


class Linear:
    def __init__(self, matrix: PackedMatrices, dtype: torch.dtype) -> None:
        self._layer = _layer(matrix, None, dtype)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._layer(inputs)


class Experts:
    def __init__(
        self,
        gate_up: PackedMatrices,
        down: PackedMatrices,
        local_of: torch.Tensor,
        activation: Activation,
        dtype: torch.dtype,
    ) -> None:
        self._gate_up, self._down = (
            [_WidthGroup(matrices, bits, local_of, dtype) for bits in sorted(set(matrices.widths))]
            for matrices in (gate_up, down)
        )
        self._local_of, self._activation, self._gate_up_rows = local_of, activation, gate_up.rows

    def __call__(self, inputs: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        known: dict[Any, Tasks] = {}
        gate_up, rows = (inputs.new_empty(ids.numel(), width) for width in (self._gate_up_rows, inputs.shape[1]))
        for group in self._gate_up:
            group.multiply(inputs, ids, gate_up, known)
        intermediate = activate(gate_up, self._activation)
        for group in self._down:
            group.multiply(intermediate, ids, rows, known)
        return sum_slots(rows, ids, weights, self._local_of)
