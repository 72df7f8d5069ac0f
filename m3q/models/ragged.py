"""Run a model's layers on sequences of any lengths at once, new or continued."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from m3q.models.attention import History, Span, attend
from m3q.models.indexer import Indexer
from m3q.models.layer import Layer
from m3q.models.model import Model, Rounding
from m3q.models.roles import Kind, Role
from m3q.models.skeleton import Head, Skeleton

_ATTENTION = "m3q_ragged"


class Run(NamedTuple):
    """The next tokens of one sequence."""

    tokens: Sequence[int]
    position: int = 0
    history: History | None = None  # None keeps nothing


class RaggedModel:
    """Activations are `[tokens, 1, hidden]`, with the runs end to end. Its layers work on the runs last begun."""

    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_ATTENTION, attend)
        self.model, self.device, self.dtype = model, device, dtype
        self._skeleton = Skeleton(model, 1, _ATTENTION, device)

    @cached_property
    def _embedding(self) -> torch.Tensor:
        return self.model.weight(Role(Kind.EMBEDDING))

    def begin(self, runs: Sequence[Run]) -> torch.Tensor:
        """The first layer's input."""
        self._runs, self._histories = runs, [run.history or History() for run in runs]
        self._starts = list(accumulate((len(run.tokens) for run in runs), initial=0))
        tokens = torch.tensor([token for run in runs for token in run.tokens])
        positions = torch.cat([run.position + torch.arange(len(run.tokens)) for run in runs])
        embeddings = self._embedding[tokens[:, None]].to(self.device, self.dtype)
        hidden, arguments = self._skeleton.prepare(embeddings, position_ids=positions[:, None].to(self.device))
        self._angles = arguments[0]["position_embeddings"]
        return hidden

    def layer(self, index: int, device: torch.device | None = None) -> Layer:
        device, architecture = device or self.device, self.model.architecture
        module = self._skeleton.empty_layer(index)
        roles = [role for role in architecture.layer_shapes if role.kind is Kind.INDEXER and role.layer == index]
        if roles and architecture.indexer:
            weights = {role.part: self.model.weight(role, device).to(self.dtype) for role in roles}
            rounding = self.model.input_rounding(Role(Kind.INDEXER, "q", index), device)
            hook = partial(_add_selection, architecture.indexer, weights, rounding)
            module.get_submodule("self_attn").register_forward_pre_hook(hook, with_kwargs=True)
        return Layer(self.model, index, module, partial(self._arguments, device), device, self.dtype)

    def head(self) -> Head:
        return self._skeleton.head(self.device, self.dtype)

    def _arguments(self, device: torch.device, first: int, count: int) -> dict[str, Any]:
        spans, starts = [], self._starts
        for number in range(bisect_right(starts, first) - 1, bisect_left(starts, first + count)):
            run, start, end = self._runs[number], max(starts[number], first), min(starts[number + 1], first + count)
            position, is_last = run.position + start - starts[number], not run.history and end == starts[number + 1]
            spans.append(Span(slice(start - first, end - first), position, self._histories[number], is_last))
        angles = tuple(part[first : first + count].to(device) for part in self._angles)
        return {"position_embeddings": angles, "attention_mask": None, "spans": spans}


def _add_selection(
    indexer: Indexer,
    weights: dict[str, torch.Tensor],
    rounding: Rounding | None,
    module: Any,
    given: tuple[Any, ...],
    named: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    inputs = rounding(named["hidden_states"]) if rounding else named["hidden_states"]
    operands = (part[:, 0] for part in (inputs, *named["position_embeddings"]))
    return given, named | {"selection": indexer.select(weights, *operands)}
