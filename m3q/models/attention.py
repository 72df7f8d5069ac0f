"""Causal attention over sequences of any lengths, side by side with no padding, each with its own past.

transformers projects, norms and rotates, and then calls `attend`. Its own masks for M3 take 64 × length² numbers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from m3q.models.indexer import Selection

_MASKED_QUERIES = 512
_GROWTH = 128


class History:
    """One sequence's keys and values, by layer."""

    def __init__(self) -> None:
        self._buffers: dict[int, list[torch.Tensor]] = {}

    def extended(self, layer: int, position: int, new: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Each of `new`, `[heads, tokens, size]`, after the `position` tokens that came before it."""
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
    selection: Selection | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """To transformers each token is a window of its own, so the operands are `[tokens, heads, 1, size]`."""
    queries, *new = (part[:, :, 0].transpose(0, 1) for part in (query, key, value))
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
