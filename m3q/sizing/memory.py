"""What serving takes of each GPU. docs/plan.md says what each part was checked against."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from m3q.configs.gpus import GIB
from m3q.configs.serve import Cache
from m3q.models.roles import Kind, Role
from m3q.sizing.build import Build
from m3q.sizing.layout import Layout

BATCHED_TOKENS = 2048  # the serve command sets it, since the activations grow with it
# CUDA, NCCL and activations, as they are implied by the figures of the published 3.2-bit M3 in eager mode.
EAGER_OVERHEAD = 1.25 * GIB
_GRAPHS, _TOWER_ACTIVATIONS = 1.0 * GIB, 1.5 * GIB  # assumed
_NUMBER_BYTES = {Cache.BF16: 2, Cache.FP8: 1}
_DEFAULT_BLOCK = 64


@dataclass(frozen=True)
class Load:
    """What is to be served."""

    context: int
    concurrency: int
    caches: tuple[Cache, Cache]
    vision: bool


@dataclass(frozen=True)
class Share:
    """Of one GPU."""

    weights_bytes: int
    kv_cache_bytes: int
    indexer_cache_bytes: int
    headroom_bytes: int
    spare_bytes: int  # negative if it does not fit
    cache_tokens: int  # with the spare bytes used too


def fullest_share(build: Build, layout: Layout, load: Load, usable_bytes: float) -> Share:
    shares = list(stage_shares(build, layout, load, usable_bytes))
    fullest = min(shares, key=lambda share: share.spare_bytes)
    return replace(fullest, cache_tokens=min(share.cache_tokens for share in shares))


def token_numbers(build: Build, layout: Layout, layers: range) -> tuple[int, int]:
    """What a token leaves in one GPU's two caches. Key heads are split, and the indexer's one head is repeated."""
    architecture = build.model.architecture
    numbers = [architecture.cached_numbers(layer) for layer in layers]
    return sum(kv for kv, _ in numbers) // min(layout.tensor, architecture.kv_heads), sum(index for _, index in numbers)


def stage_shares(build: Build, layout: Layout, load: Load, usable_bytes: float) -> Iterator[Share]:
    """Of one GPU in each stage of the pipeline."""
    architecture = build.model.architecture
    block = architecture.indexer.block_size if architecture.indexer else _DEFAULT_BLOCK
    tokens = (load.concurrency * -(-load.context // block) + 1) * block  # vLLM keeps one block empty
    has_tower = load.vision and build.model.tower_numbers > 0
    headroom = round(EAGER_OVERHEAD + _GRAPHS + has_tower * _TOWER_ACTIVATIONS)
    for layers in layout.stages(architecture.layers):
        weights = round(_weights(build, layout, layers) + has_tower * 2 * build.model.tower_numbers / layout.tensor)
        numbers = zip(token_numbers(build, layout, layers), load.caches, strict=True)
        kv, index = (count * _NUMBER_BYTES[cache] for count, cache in numbers)
        room = round(usable_bytes) - weights - headroom
        most = max(room // (max(kv + index, 1) * block) - 1, 0) * block
        yield Share(weights, kv * tokens, index * tokens, headroom, room - (kv + index) * tokens, most)


def _weights(build: Build, layout: Layout, layers: range) -> float:
    architecture = build.model.architecture
    total = sum(build.expert_bytes(layer, in_file=False) for layer in layers) / layout.tensor
    for role in architecture.other_shapes:
        outside = 0 if role.kind is Kind.EMBEDDING else architecture.layers - 1
        if (outside if role.layer is None else role.layer) in layers:
            total += build.weight_bytes(role, in_file=False) / _parts(role, layout.tensor, architecture.kv_heads)
    return total


def _parts(role: Role, ranks: int, kv_heads: int) -> int:
    if (role.kind, role.part) in ((Kind.ATTENTION, "k"), (Kind.ATTENTION, "v"), (Kind.INDEXER, "q")):
        return min(ranks, kv_heads)
    return 1 if role.kind in (Kind.NORM, Kind.ROUTER, Kind.INDEXER) else ranks
