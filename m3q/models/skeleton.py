"""transformers' text model with no weights, from which layers and the head are made one at a time."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from m3q.errors import InputError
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
        roles = Role(Kind.NORM, "final"), Role(Kind.HEAD)
        gain, weight = (self._model.weight(role, device).to(dtype) for role in roles)
        norm = copy.deepcopy(self._norm)
        norm.load_state_dict({"weight": gain}, assign=True)
        return Head(norm.requires_grad_(False), weight, self._model.architecture.logit_divisor)


def _plain_attention(config: dict[str, Any]) -> dict[str, Any]:
    """A copy. For an attention that it lacks, transformers would fetch a kernel from the hub and run it."""
    return {
        key: _plain_attention(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in config.items()
        if not key.endswith(("attn_implementation", "experts_implementation"))
    }
