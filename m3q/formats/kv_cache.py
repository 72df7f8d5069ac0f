"""The FP8 KV cache: the scales that a checkpoint may store for it, and what it does to keys and values."""

import torch

from m3q.formats.fp8 import LARGEST

# Attention's own scales, each with the projection that the index files it under.
CACHE_PROJECTIONS = {
    "q_scale": "q_proj",
    "k_scale": "k_proj",
    "v_scale": "v_proj",
    "kv_scale": "k_proj",
    "prob_scale": "v_proj",
    "prob_output_scale": "v_proj",
}
CACHE_SUFFIXES = frozenset(CACHE_PROJECTIONS)


def through_fp8_cache(scale: torch.Tensor, cached: torch.Tensor) -> torch.Tensor:
    codes = (cached.float() / scale).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
    return (codes.float() * scale).to(cached.dtype)
