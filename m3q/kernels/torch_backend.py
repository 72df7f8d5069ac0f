"""The reference back end: decode a matrix, and multiply in F32. It runs anywhere, slowly."""

import torch

from m3q.kernels.packed import PackedMatrices, TrellisMatrices
from m3q.models.activation import Activation


def obstacle(matrices: PackedMatrices | TrellisMatrices) -> str | None:
    return None


class Linear:
    def __init__(self, matrix: PackedMatrices, dtype: torch.dtype) -> None:
        self._matrix = matrix

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return (inputs.float() @ self._matrix.decode(0).T).to(inputs.dtype)


class Experts:
    def __init__(
        self,
        gate_up: PackedMatrices | TrellisMatrices,
        down: PackedMatrices | TrellisMatrices,
        local_of: torch.Tensor,
        activation: Activation,
        dtype: torch.dtype,
    ) -> None:
        self._gate_up, self._down, self._activation = gate_up, down, activation
        self._ids = {local: number for number, local in enumerate(local_of.tolist()) if local >= 0}

    def __call__(self, inputs: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        outputs = torch.zeros_like(inputs, dtype=torch.float32)
        for local, number in self._ids.items():
            shares, chosen = torch.where(ids == number, weights, 0).sum(1, keepdim=True), (ids == number).any(1)
            # Picking the tokens out would make a GPU wait for the host, so there every expert sees them all.
            if not inputs.is_cuda and not chosen.any():
                continue
            tokens = slice(None) if inputs.is_cuda else chosen
            intermediate = self._activation(inputs[tokens].float() @ self._gate_up.decode(local).T)
            outputs[tokens] += torch.where(
                chosen[tokens, None], intermediate @ self._down.decode(local).T * shares[tokens], 0
            )
        return outputs.to(inputs.dtype)
