"""Run a model's layers on sequences of any lengths at once, new or continued, side by side with no padding.

transformers projects, norms and rotates, and then calls `attend`. Its own masks for M3 take 64 × length² numbers.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from m3q.formats.table import PLAIN
from m3q.models.indexer import Indexer, Selection
from m3q.models.layer import Layer
from m3q.models.model import CacheRounding, Model, Rounding
from m3q.models.roles import Kind, Role
from m3q.models.stream import Head, Skeleton

_MASKED_QUERIES = 512
_GROWTH = 128
_ATTENTION = "m3q_ragged"


class History:
    """One sequence's keys and values, by layer."""

    def __init__(self) -> None:
        self._buffers: dict[int, list[torch.Tensor]] = {}

    def extended(self, layer: int, position: int, new: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Append each of `new`, `[heads, tokens, size]`, to the `position` tokens before it, and return the whole."""
        end, buffers = position + new[0].shape[1], self._buffers.get(layer, [])
        if not buffers or buffers[0].shape[1] < end:
            grown = [part.new_empty(len(part), end + _GROWTH, part.shape[2]) for part in new]
            for larger, old in zip(grown, buffers, strict=False):
                larger[:, :position] = old[:, :position]
            buffers = self._buffers[layer] = grown
        for buffer, part in zip(buffers, new, strict=True):
            buffer[:, position:end] = part
        return [buffer[:, :end] for buffer in buffers]

    def forget(self, layer: int) -> None:
        del self._buffers[layer]


class Span(NamedTuple):
    """The rows of a batch that belong to one sequence."""

    rows: slice
    position: int
    history: History
    is_last: bool  # nothing will follow it


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    spans: Sequence[Span],
    rounding: CacheRounding,
    selection: Selection | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Attend within each sequence.

    To transformers each token is a window of its own, so the operands are `[tokens, heads, 1, size]`.
    """
    queries, *new = (part[:, :, 0].transpose(0, 1) for part in (query, key, value))
    if rounding.keys and rounding.values:
        new = [rounding.keys(new[0]), rounding.values(new[1])]
    if selection and rounding.indexer:
        selection = replace(
            selection, queries=rounding.indexer(selection.queries), keys=rounding.indexer(selection.keys)
        )
    new += [selection.keys] if selection else []
    outputs = torch.empty_like(queries)
    for rows, position, history, is_last in spans:
        keys, values, *index_keys = history.extended(module.layer_idx, position, [part[:, rows] for part in new])
        is_sparse = selection is not None and keys.shape[1] > selection.indexer.reach
        size = _MASKED_QUERIES if position or is_sparse else rows.stop - rows.start
        for first in range(rows.start, rows.stop, size):
            few = slice(first, min(first + size, rows.stop))
            end = position + few.stop - rows.start
            visible = selection.visible(few, index_keys[0][:, :end]) if selection and is_sparse else None
            outputs[:, few] = _weighted_values(queries[:, few], keys[:, :end], values[:, :end], visible, scaling)
        if is_last:
            history.forget(module.layer_idx)
    return outputs.transpose(0, 1)[:, None], None


def _weighted_values(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor | None, scale: float
) -> torch.Tensor:
    """The queries are the last tokens of the keys. `visible` is `[key heads, queries, keys]`, and causal if None."""
    count, length, grouped = queries.shape[1], keys.shape[1], queries.unflatten(0, (len(keys), -1))
    if visible is None and 1 < count < length:
        visible = torch.ones(1, count, length, dtype=torch.bool, device=keys.device).tril_(length - count)
    if count == 1:  # a group's heads pose as tokens, so that the keys are read once
        grouped = grouped.transpose(1, 2)
    keys, values = (part[:, None].expand(-1, grouped.shape[1], -1, -1) for part in (keys, values))
    mask, is_causal = None if visible is None else visible[:, None], visible is None and count > 1
    outputs = scaled_dot_product_attention(grouped, keys, values, attn_mask=mask, is_causal=is_causal, scale=scale)
    return outputs.reshape(queries.shape)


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
        is_packed = self.model.stored(role := Role(Kind.EMBEDDING)).scheme != PLAIN
        return self.model.table(role, dtype=self.dtype if is_packed else None)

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
        arguments = partial(self._arguments, device, self.model.cache_rounding(index, device))
        return Layer(self.model, index, module, arguments, device, self.dtype)

    def head(self) -> Head:
        return self._skeleton.head(self.device, self.dtype)

    def _arguments(self, device: torch.device, rounding: CacheRounding, first: int, count: int) -> dict[str, Any]:
        spans, starts = [], self._starts
        for number in range(bisect_right(starts, first) - 1, bisect_left(starts, first + count)):
            run, start, end = self._runs[number], max(starts[number], first), min(starts[number + 1], first + count)
            position, is_last = run.position + start - starts[number], not run.history and end == starts[number + 1]
            spans.append(Span(slice(start - first, end - first), position, self._histories[number], is_last))
        angles = tuple(part[first : first + count].to(device) for part in self._angles)
        return {"position_embeddings": angles, "attention_mask": None, "spans": spans, "rounding": rounding}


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
