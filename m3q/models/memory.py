"""How vLLM splits a model over GPUs, and what that takes of each. docs/plan.md says what this was checked against."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch

from m3q.configs.budget import Cache
from m3q.configs.gpus import GIB, Gpus, published_bandwidth
from m3q.errors import InputError
from m3q.formats.table import PLAIN
from m3q.models.draft import Draft
from m3q.models.roles import DOWN, Kind, Role
from m3q.models.sizes import Build

_KERNEL_STEP = 128
_GPU_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
BATCHED_TOKENS = 2048  # the serve command sets it, since the activations grow with it
_BATCHES_IN_FLIGHT = 2
# Activations and workspaces, as they are implied by the figures of the published 3.2-bit M3 in eager mode.
EAGER_OVERHEAD = 1.25 * GIB
_GRAPHS, _TOWER_ACTIVATIONS, _DRAFT_ACTIVATIONS = 1.0 * GIB, 1.5 * GIB, 0.5 * GIB  # assumed
_NUMBER_BYTES = {Cache.BF16: 2, Cache.FP8: 1}
_DEFAULT_BLOCK = 64
_LONGEST_COUNT = 3  # digits: 4090 is a card


def larger_counts(count: int) -> list[int]:
    """The usual numbers of GPUs above `count`."""
    return [each for each in _GPU_COUNTS if each > count]


@dataclass(frozen=True)
class Layout:
    tensor: int
    pipeline: int
    keeps_experts_whole: bool

    @classmethod
    def choose(cls, build: Build, count: int, has_plugin: bool) -> "Layout":
        """Take as much tensor parallelism as the shapes allow, and a pipeline for the rest."""
        architecture = build.model.architecture
        heads, kv_heads, shapes = architecture.heads, architecture.kv_heads, architecture.layer_shapes
        split = {
            (shapes[role][1], build.others.get(role, PLAIN).group_size or 1)
            for role in shapes
            if role.part in ("o", DOWN)
        }

        def works(ranks: int) -> bool:
            shares_heads = not heads % ranks and not (kv_heads % ranks and ranks % kv_heads)
            cuts_no_group = all(not columns % (ranks * group) for columns, group in split)
            return not count % ranks and shares_heads and (ranks == 1 or cuts_no_group)

        tensor = max(filter(works, range(1, count + 1)))
        # The plugin can split experts unevenly, but whole experts are then faster.
        unit = _KERNEL_STEP if has_plugin else build.experts.group_size or 1
        return cls(tensor, count // tensor, tensor > 1 and bool(architecture.expert_width % (unit * tensor)))

    @property
    def options(self) -> list[tuple[str, ...]]:
        sizes = {"--tensor-parallel-size": self.tensor, "--pipeline-parallel-size": self.pipeline}
        options: list[tuple[str, ...]] = [(flag, str(size)) for flag, size in sizes.items() if size > 1]
        return options + ([("--enable-expert-parallel",)] if self.keeps_experts_whole else [])

    def parts(self, role: Role, kv_heads: int) -> int:
        """Into how many parts a weight is cut. Where they are fewer than the ranks, several ranks hold each."""
        if (role.kind, role.part) in ((Kind.ATTENTION, "k"), (Kind.ATTENTION, "v"), (Kind.INDEXER, "q")):
            return min(self.tensor, kv_heads)
        return 1 if role.kind in (Kind.NORM, Kind.ROUTER, Kind.INDEXER) else self.tensor

    def stages(self, layers: int) -> list[range]:
        """Split the layers by vLLM's rule: spare ones go to the stages before the last, from the back."""
        each, spare = divmod(layers, self.pipeline)
        counts = (each + (self.pipeline - 1 - spare <= stage < self.pipeline - 1) for stage in range(self.pipeline))
        return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]


@dataclass(frozen=True)
class Load:
    """The workload to be served."""

    context: int
    concurrency: int
    caches: tuple[Cache, Cache]
    vision: bool
    draft: Draft | None = None


@dataclass(frozen=True)
class GpuMemory:
    """How one GPU's memory is spent."""

    weights_bytes: int
    kv_cache_bytes: int
    indexer_cache_bytes: int
    draft_bytes: int  # its weights, its cache and its activations
    headroom_bytes: int
    spare_bytes: int  # negative if it does not fit
    cache_tokens: int  # with the spare bytes used too


def fullest_share(build: Build, layout: Layout, load: Load, usable_bytes: float) -> GpuMemory:
    shares = list(stage_shares(build, layout, load, usable_bytes))
    fullest = min(shares, key=lambda share: share.spare_bytes)
    return replace(fullest, cache_tokens=min(share.cache_tokens for share in shares))


def token_numbers(build: Build, layout: Layout, layers: range) -> tuple[int, int]:
    """Count the numbers that a token adds to one GPU's two caches. Key heads are split; the indexer's is repeated."""
    architecture = build.model.architecture
    numbers = [architecture.cached_numbers(layer) for layer in layers]
    return sum(kv for kv, _ in numbers) // min(layout.tensor, architecture.kv_heads), sum(index for _, index in numbers)


def stage_shares(build: Build, layout: Layout, load: Load, usable_bytes: float) -> Iterator[GpuMemory]:
    """Yield the memory of one GPU in each stage of the pipeline."""
    architecture = build.model.architecture
    block = architecture.indexer.block_size if architecture.indexer else _DEFAULT_BLOCK
    tokens = (load.concurrency * -(-load.context // block) + 1) * block  # vLLM keeps one block empty
    has_tower = load.vision and build.model.tower_numbers > 0
    headroom = round(EAGER_OVERHEAD + _GRAPHS + has_tower * _TOWER_ACTIVATIONS + _staged_bytes(build))
    for layers in layout.stages(architecture.layers):
        weights = round(_weights(build, layout, layers) + has_tower * 2 * build.model.tower_numbers / layout.tensor)
        numbers = zip(token_numbers(build, layout, layers), load.caches, strict=True)
        kv, index = (count * _NUMBER_BYTES[cache] for count, cache in numbers)
        draft = _draft_bytes(load, layout, block, kv + index)
        room = round(usable_bytes) - weights - draft - headroom
        most = max(room // (max(kv + index, 1) * block) - 1, 0) * block
        yield GpuMemory(weights, kv * tokens, index * tokens, draft, headroom, room - (kv + index) * tokens, most)


def _staged_bytes(build: Build) -> int:
    """The copy of a batch's inputs that the experts' kernel may make, with each expert's share padded."""
    architecture, experts = build.model.architecture, build.experts
    estimates = experts.format.estimates(experts.format.scheme(group_size=experts.group_size))
    if not estimates or not estimates.staged_inputs:
        return 0
    rows = BATCHED_TOKENS * build.model.experts_per_token + architecture.experts * estimates.staged_inputs
    return 2 * rows * architecture.hidden_size


def _draft_bytes(load: Load, layout: Layout, block: int, token_bytes: int) -> int:
    """The draft's window takes blocks from the model's own pool, and they are as large as the model's."""
    if not load.draft:
        return 0
    kept = load.concurrency * (load.draft.window + block) + _BATCHES_IN_FLIGHT * BATCHED_TOKENS
    tokens = min(kept, load.concurrency * (load.context + block))
    return round(load.draft.weights_bytes(layout.tensor) + tokens * token_bytes + _DRAFT_ACTIVATIONS)


def _weights(build: Build, layout: Layout, layers: range) -> float:
    architecture = build.model.architecture
    total = sum(build.expert_bytes(layer, in_file=False) for layer in layers) / layout.tensor
    last = architecture.layers - 1
    for role in architecture.other_shapes:
        places = {last if role.layer is None else role.layer}
        if role.kind is Kind.EMBEDDING:
            places = {0, last} if architecture.tied_head else {0}
        if not places.isdisjoint(layers):
            total += build.weight_bytes(role, in_file=False) / layout.parts(role, architecture.kv_heads)
    return total


def visible_gpus(count: int | None = None) -> Gpus | None:
    """The first `count` GPUs here, or all of them. None if there are not so many."""
    visible = torch.cuda.device_count()
    if not visible or (count or 0) > visible:
        return None
    cards = [torch.cuda.get_device_properties(number) for number in range(count or visible)]
    smallest = min(cards, key=lambda card: card.total_memory)
    capabilities = [(10 * card.major + card.minor) / 10 for card in cards]
    # The oldest card decides what can run, unless a newer one needs its own attention back end.
    is_mixed = min(capabilities) < 12 <= max(capabilities)
    bandwidth = min(published_bandwidth(card.name) or 0 for card in cards) or None
    return Gpus(len(cards), smallest.total_memory, None if is_mixed else min(capabilities), smallest.name, bandwidth)


def is_auto(text: str) -> bool:
    return text.strip().lower() == "auto"


def named_gpus(text: str) -> Gpus:
    if gpus := visible_gpus() if is_auto(text) else Gpus.parse(text):
        return gpus
    raise InputError("--gpus is auto, and torch sees no GPU here. Name those that will serve, such as 2x96GB.")


def serving_gpus(text: str | None, budgeted: str | None) -> Gpus | None:
    """The GPUs that `serve --gpus` means. A count that is not here is of the budget's cards, if there is a budget."""
    if text is None:
        return visible_gpus()
    if not (text := text.strip()).isdecimal() or len(text) > _LONGEST_COUNT:
        return named_gpus(text)
    return visible_gpus(int(text)) or replace(Gpus.parse(budgeted) if budgeted else Gpus(1), count=int(text))
