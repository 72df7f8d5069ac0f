"""Causal attention over vLLM's paged cache. A cache here is [block, head, slot, channel]."""

from itertools import pairwise

import torch

from vllm_torch_kernels.release import cpu_ops, replace


def write_cache(cache, slots, values):
    """`values` is [token, head, channel]. Padding has a negative slot."""
    real = (slots >= 0).nonzero()[:, 0]
    cache[slots[real] // cache.shape[2], :, slots[real] % cache.shape[2]] = values[real].to(cache.dtype)


def read_cache(cache, blocks, length):
    """One request's [head, token, channel]."""
    positions = torch.arange(length)
    return cache[blocks[positions // cache.shape[2]].long(), :, positions % cache.shape[2]].transpose(0, 1)


def causal_mask(queries, length):
    """The queries are the last tokens of the request."""
    return torch.arange(length) <= torch.arange(length - queries, length)[:, None]


def attend(query, keys, values, visible, scale):
    """`query` and the result are [token, head, channel]."""
    return torch.nn.functional.scaled_dot_product_attention(
        query.transpose(0, 1).float(), keys.float(), values.float(), visible, scale=scale, enable_gqa=True
    ).transpose(0, 1)


def _store(key, value, key_cache, value_cache, slots, *_, **__):
    write_cache(key_cache, slots, key)
    write_cache(value_cache, slots, value)


def _paged_attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **rest):
    assert rest["causal"] and rest["sliding_window"] == -1 and not rest["softcap"], "only plain causal attention"
    spans = pairwise(query_start_loc.tolist())
    for (start, end), length, blocks in zip(spans, seq_lens.tolist(), block_table, strict=False):
        keys, values = (read_cache(cache, blocks, length) for cache in (key_cache, value_cache))
        output[start:end] = attend(query[start:end], keys, values, causal_mask(end - start, length), scale)


def install():
    replace(
        cpu_ops,
        cpu_attn_get_scheduler_metadata=lambda **_: None,
        cpu_attn_reshape_and_cache=_store,
        cpu_attention_with_kv_cache=_paged_attention,
    )
