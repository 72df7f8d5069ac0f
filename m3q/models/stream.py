"""Run a model one layer at a time, so that memory does not depend on its depth."""

from typing import Any

import torch

from m3q.models.layer import Layer
from m3q.models.model import Model
from m3q.models.roles import Kind, Role
from m3q.models.skeleton import Head, Skeleton
from m3q.ranks.team import ALONE, Team


def compute_dtype(device: torch.device) -> torch.dtype:
    # Never F16: activations pass 65,504. Most CPUs multiply BF16 ten times slower than F32, or worse.
    return torch.bfloat16 if device.type == "cuda" else torch.float32


class StreamedModel:
    """For unpadded windows of one length. It is differentiable, which `RaggedModel` is not."""

    def __init__(
        self, model: Model, length: int, device: torch.device, dtype: torch.dtype | None = None, team: Team = ALONE
    ) -> None:
        self.model, self.length, self.device, self.team = model, length, device, team
        self.dtype = dtype or compute_dtype(device)
        self._skeleton = Skeleton(model, length, "sdpa", device)
        self._arguments: dict[int, list[dict[str, Any]]] = {}

    def embed(self, windows: torch.Tensor) -> torch.Tensor:
        """Token ids `[windows, length]` to the first layer's input."""
        table = self.model.weight(Role(Kind.EMBEDDING), self.device)
        hidden = table[windows.to(self.device)].to(self.dtype)
        for window in hidden.split(1):
            window.copy_(self._skeleton.prepare(window)[0])
        return hidden

    def layer(self, index: int, then: int | None = None) -> Layer:
        """`then` is the layer that will be asked for next, if not the one after."""

        def arguments(first: int, count: int) -> dict[str, Any]:
            return self._layer_arguments(count)[index]

        experts = self.team.deal([0] * self.model.architecture.experts)
        self.model.expect([index, index + 1 if then is None else then], experts)
        module = self._skeleton.empty_layer(index)
        return Layer(self.model, index, module, arguments, self.device, self.dtype, self.team)

    def head(self) -> Head:
        return self._skeleton.head(self.device, self.dtype)

    def _layer_arguments(self, batch_size: int) -> list[dict[str, Any]]:
        if batch_size not in self._arguments:
            shape = (batch_size, self.length, self.model.architecture.hidden_size)
            blank = torch.zeros(shape, dtype=self.dtype, device=self.device)
            self._arguments[batch_size] = self._skeleton.prepare(blank)[1]
        return self._arguments[batch_size]
