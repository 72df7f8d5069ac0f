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
CALIBRATED_SCALES = {"k": "k_scale", "v": "v_scale"}  # those that m3q writes, by the projection's role
# A config's `kv_cache_scheme`.
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}

# RoPE can raise a key's peak by √2, and other text by more. Clipping costs much, and room costs almost nothing: E4M3
# keeps its full precision down to 1/28,672 of its largest number.
_HEADROOM = 4
_EXPONENTS = (-24, 8)  # of the scales that both F16 and a cache can use


def cache_scale(peak: torch.Tensor) -> torch.Tensor:
    """The scale for numbers up to `peak`. It is a power of two, since vLLM may load it in the model's own type."""
    return (_HEADROOM * peak.float() / LARGEST).log2().ceil().clamp(*_EXPONENTS).exp2().view(1)


def through_fp8_cache(scale: torch.Tensor, cached: torch.Tensor) -> torch.Tensor:
    codes = (cached.float() / scale).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
    return (codes.float() * scale).to(cached.dtype)
