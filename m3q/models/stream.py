"""Run a model one layer at a time, so that memory does not depend on its depth."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from m3q.errors import InputError
from m3q.models.layer import Layer
from m3q.models.model import Model
from m3q.models.roles import Kind, Role


def compute_dtype(device: torch.device) -> torch.dtype:
    # Never F16: activations pass 65,504. Most CPUs multiply BF16 ten times slower than F32, or worse.
    return torch.bfloat16 if device.type == "cuda" else torch.float32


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


class StreamedModel:
    """For unpadded windows of one length."""

    def __init__(self, model: Model, length: int, device: torch.device, dtype: torch.dtype | None = None) -> None:
        from accelerate import init_empty_weights

        self.model, self.length, self.device = model, length, device
        self.dtype = dtype or compute_dtype(device)
        try:
            with init_empty_weights(include_buffers=False):
                self._skeleton = model.family.skeleton(copy.deepcopy(model.checkpoint.config), length).eval()
        except Exception as error:  # transformers' validation raises many unrelated types
            raise InputError(f"transformers refuses config.json ({error}). Restore the model's own.") from error
        self._skeleton.set_attn_implementation("sdpa")
        self._skeleton.rotary_emb.to(device)
        # What is left of the model prepares the first layer's input and every layer's masks and positions.
        self._empty_layers, self._empty_norm = self._skeleton.layers, self._skeleton.norm
        self._skeleton.layers = nn.ModuleList(_Probe() for _ in self._empty_layers)
        self._skeleton.norm = nn.Identity()
        self._arguments: dict[int, list[dict[str, Any]]] = {}

    def embed(self, windows: torch.Tensor) -> torch.Tensor:
        """Token ids `[windows, length]` to the first layer's input."""
        table = self.model.weight(Role(Kind.EMBEDDING), self.device)
        hidden = table[windows.to(self.device)].to(self.dtype)
        for window in hidden.split(1):
            window.copy_(self._run_skeleton(window))
        return hidden

    def layer(self, index: int) -> Layer:
        def arguments(batch_size: int) -> dict[str, Any]:
            return self._layer_arguments(batch_size)[index]

        module = copy.deepcopy(self._empty_layers[index])
        return Layer(self.model, index, module, arguments, self.device, self.dtype)

    def head(self) -> Head:
        gain, weight = (
            self.model.weight(role, self.device).to(self.dtype) for role in (Role(Kind.NORM, "final"), Role(Kind.HEAD))
        )
        norm = copy.deepcopy(self._empty_norm)
        norm.load_state_dict({"weight": gain}, assign=True)
        return Head(norm.requires_grad_(False), weight, self.model.architecture.logit_divisor)

    def final_hidden(self, windows: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(windows)
        for index in range(self.model.architecture.layers):
            self.layer(index)(hidden)
        return hidden

    def _layer_arguments(self, batch_size: int) -> list[dict[str, Any]]:
        if batch_size not in self._arguments:
            shape = (batch_size, self.length, self.model.architecture.hidden_size)
            self._run_skeleton(torch.zeros(shape, dtype=self.dtype, device=self.device))
            self._arguments[batch_size] = [probe.arguments for probe in self._skeleton.layers]
        return self._arguments[batch_size]

    def _run_skeleton(self, embeddings: torch.Tensor) -> torch.Tensor:
        return self._skeleton(inputs_embeds=embeddings, use_cache=False).last_hidden_state
