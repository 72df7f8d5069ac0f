"""The options of `vllm serve` that hold a model to the memory that was planned for it."""

from m3q.configs.serve import Cache
from m3q.models.architecture import Architecture
from m3q.sizing.memory import BATCHED_TOKENS, Load

Option = tuple[str, ...]  # a flag, and its value if it has one
LOOPBACK: Option = ("--host", "127.0.0.1")
_FEWEST_SEQUENCES = 32  # short requests share the cache that one long one would fill


def cache_options(architecture: Architecture, caches: tuple[Cache, Cache]) -> list[Option]:
    flags = ["--kv-cache-dtype", *(["--attention-config.indexer_kv_dtype"] if architecture.indexer else [])]
    return [(flag, "fp8") for flag, cache in zip(flags, caches, strict=False) if cache is Cache.FP8]


def load_options(load: Load, utilization: float) -> list[Option]:
    limits = {
        "--max-model-len": load.context,
        "--max-num-seqs": max(load.concurrency, _FEWEST_SEQUENCES),
        "--max-num-batched-tokens": BATCHED_TOKENS,
        "--gpu-memory-utilization": utilization,
    }
    return [(flag, str(value)) for flag, value in limits.items()]
