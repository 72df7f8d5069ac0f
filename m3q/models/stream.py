"""Run a model one layer at a time, in transformers' own modules, so that memory does not depend on its depth."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from m3q.distributed.group import ALONE, ProcessGroup
from m3q.errors import InputError
from m3q.models.layer import Layer
from m3q.models.model import Model
from m3q.models.roles import Kind, Role


@dataclass(frozen=True)
class Head:
    norm: nn.Module
    weight: torch.Tensor
    divisor: float

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        """F32 logits. Give it few tokens at a time: M3's vocabulary makes them 0.8 MB each."""
        return (self.norm(hidden) @ self.weight.T).float() / self.divisor


class _Probe(nn.Module):
    """Stands where a layer was, to learn what transformers would pass to it."""

    def forward(self, hidden: torch.Tensor, **arguments: Any) -> torch.Tensor:
        self.arguments = arguments
        return hidden


class Skeleton:
    def __init__(self, model: Model, length: int, attention: str, device: torch.device) -> None:
        """For windows of `length`. `attention` names one of transformers' attention functions."""
        from accelerate import init_empty_weights

        self._model = model
        try:
            with init_empty_weights(include_buffers=False):
                self._frame = model.family.skeleton(_plain_attention(model.checkpoint.config), length).eval()
        except Exception as error:  # transformers' validation raises many unrelated types
            raise InputError(f"transformers refuses config.json ({error}). Restore the model's own.") from error
        self._frame.set_attn_implementation(attention)
        self._frame.rotary_emb.to(device)
        self._layers, self._norm = self._frame.layers, self._frame.norm
        self._frame.layers = nn.ModuleList(_Probe() for _ in self._layers)
        self._frame.norm = nn.Identity()

    def prepare(self, embeddings: torch.Tensor, **given: Any) -> tuple[torch.Tensor, list[dict[str, Any]]]:
        """The first layer's input, and every layer's masks and positions."""
        hidden = self._frame(inputs_embeds=embeddings, use_cache=False, **given).last_hidden_state
        return hidden, [probe.arguments for probe in self._frame.layers]

    def empty_layer(self, index: int) -> nn.Module:
        return copy.deepcopy(self._layers[index])

    def head(self, device: torch.device, dtype: torch.dtype) -> Head:
        gain = self._model.weight(Role(Kind.NORM, "final"), device).to(dtype)
        weight = self._model.table(Role(Kind.HEAD), device, dtype)
        norm = copy.deepcopy(self._norm)
        norm.load_state_dict({"weight": gain}, assign=True)
        return Head(norm.requires_grad_(False), weight, self._model.architecture.logit_divisor)


def _plain_attention(config: dict[str, Any]) -> dict[str, Any]:
    """Copy a config without its choice of attention: transformers would run an unknown one from the hub."""
    return {
        key: _plain_attention(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in config.items()
        if not key.endswith(("attn_implementation", "experts_implementation"))
    }


def compute_dtype(device: torch.device) -> torch.dtype:
    # Never F16: activations pass 65,504. Most CPUs multiply BF16 ten times slower than F32, or worse.
    return torch.bfloat16 if device.type == "cuda" else torch.float32


class StreamedModel:
    """Runs a model a layer at a time, on unpadded windows of one length. Unlike `RaggedModel`, it is differentiable."""

    def __init__(
        self,
        model: Model,
        length: int,
        device: torch.device,
        dtype: torch.dtype | None = None,
        ranks: ProcessGroup = ALONE,
    ) -> None:
        self.model, self.length, self.device, self.ranks = model, length, device, ranks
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
        """Load a layer, and prefetch `then`, which by default is the one after."""

        def arguments(first: int, count: int) -> dict[str, Any]:
            return self._layer_arguments(count)[index]

        experts = self.ranks.deal([0] * self.model.architecture.experts)
        self.model.expect([index, index + 1 if then is None else then], experts)
        module = self._skeleton.empty_layer(index)
        return Layer(self.model, index, module, arguments, self.device, self.dtype, self.ranks)

    def head(self) -> Head:
        return self._skeleton.head(self.device, self.dtype)

    def _layer_arguments(self, batch_size: int) -> list[dict[str, Any]]:
        if batch_size not in self._arguments:
            shape = (batch_size, self.length, self.model.architecture.hidden_size)
            blank = torch.zeros(shape, dtype=self.dtype, device=self.device)
            self._arguments[batch_size] = self._skeleton.prepare(blank)[1]
        return self._arguments[batch_size]
