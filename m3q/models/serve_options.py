"""The options of `vllm serve`. Every command that m3q prints or runs gets them from `serve_options`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from m3q.configs.budget import Cache, ServingBudget
from m3q.configs.gpus import Gpus
from m3q.configs.quantization import AUTO_ROUND, MIXED
from m3q.configs.units import size_text
from m3q.models.architecture import section
from m3q.models.dialects import compressed_tensors
from m3q.models.draft import Draft
from m3q.models.index import ModelIndex, quantization_section
from m3q.models.memory import BATCHED_TOKENS, GpuMemory, Layout, Load, fullest_share, larger_counts
from m3q.models.sizes import Build

Option = tuple[str, ...]  # a flag, and its value if it has one
_TRITON = "TRITON_ATTN"
_FEWEST_SEQUENCES = 32  # short requests share the cache that one long one would fill
_VLLM_UTILIZATION = 0.92  # the lowest default of a supported release


class ServeOptions(NamedTuple):
    options: list[Option]
    notes: list[str]

    @property
    def flags(self) -> list[str]:
        return [word for option in self.options for word in option]


@dataclass(frozen=True)
class Served:
    """What the options depend on in a checkpoint, which may be only planned."""

    build: Build
    has_plugin: bool
    has_tower: bool
    exact_cache: str | None = None  # vLLM's name for the model's own type, if the config would have the cache rounded
    always_loads_cache_scales: bool = False  # as compressed-tensors does, whatever the cache's type
    draft: Draft | None = None  # for the estimate of memory, if the budget has one

    @classmethod
    def of(cls, index: ModelIndex) -> "Served":
        declared, exact_cache = quantization_section(index.config), None
        places = declared, section(declared, "quantization", {})
        if any(place.get(key) for place in places for key in ("kv_cache_scheme", "kv_cache_quant_algo")):
            is_half = "float16" in (index.config.get("dtype"), index.config.get("torch_dtype"))
            exact_cache = "float16" if is_half else "bfloat16"
        has_plugin = declared.get("quant_method") in (AUTO_ROUND, MIXED)
        always_loads = declared.get("quant_method") == compressed_tensors.NAME and bool(index.inventory.cache_scales)
        return cls(Build.stored(index), has_plugin, bool(index.vision_tensors), exact_cache, always_loads)

    def share(self, budget: ServingBudget, gpus: Gpus) -> GpuMemory | None:
        """The memory of the fullest GPU, if the cards' size is known."""
        if (usable := gpus.usable_bytes(budget.utilization)) is None:
            return None
        layout = Layout.choose(self.build, gpus.count, self.has_plugin)
        draft = self.draft if layout.pipeline == 1 else None
        load = Load(budget.context or 1, budget.concurrency or 1, budget.caches, self.has_tower, draft)
        return fullest_share(self.build, layout, load, usable)


def serve_flags(index: ModelIndex, serving: Mapping[str, Any] | None) -> list[str]:
    """The flags for a model card and a next command. `serving` is the manifest's."""
    return serve_options(Served.of(index), ServingBudget.stored(serving, "The manifest")).flags


def serve_options(served: Served, budget: ServingBudget, gpus: Gpus | None = None) -> ServeOptions:
    """The options that serve a checkpoint as its budget says, on `gpus` or else on the budget's own."""
    model, notes = served.build.model, []
    served = replace(served, has_tower=served.has_tower and (budget.vision or budget.gpus is None))
    context = budget.context and min(budget.context, model.architecture.longest_context)
    if gpus is None:
        gpus = Gpus(1) if budget.gpus is None else Gpus.parse(budget.gpus)
        if more := _enough_gpus(served, budget, gpus):
            notes.append(f"This checkpoint has outgrown the {gpus} of its budget, so the command is for {more}.")
            gpus, context = more, None
    budget.require_usable_caches(gpus)

    if (share := served.share(budget, gpus)) and not share.cache_tokens:
        size = size_text(served.build.total_bytes)
        notes.append(f"By m3q's estimate, {size} of weights and a cache will not fit on {gpus}.")
        context = None
    elif share and context and share.spare_bytes < 0:
        wanted = f"{budget.concurrency or 1} × {context:,}"
        notes.append(f"The budget is for {wanted} tokens, and {gpus} hold about {share.cache_tokens:,}.")
        context = context if context <= share.cache_tokens else None

    layout = Layout.choose(served.build, gpus.count, served.has_plugin)
    options = [("--host", "127.0.0.1"), *layout.options]
    if gpus.machines > 1:
        options.append(("--nnodes", str(gpus.machines)))
        notes.append(
            f"Run the serve command on each of the {gpus.machines} machines, with --master-addr and the first one's "
            "address. On the others, add --headless and their --node-rank."
        )
    # With auto, vLLM measures the memory that is left, and takes the longest context that fits in it.
    options.append(("--max-model-len", str(context or "auto")))
    options += _memory_options(served, budget, gpus)
    options += _cache_options(served, budget, gpus)
    if budget.draft and layout.pipeline > 1:
        notes.append(f"{gpus} need a pipeline, in which vLLM cannot run the draft model. This command leaves it out.")
    elif budget.draft:
        options += _draft_options(budget, gpus)
        notes.append("The draft model needs vLLM 0.36 or later.")
    if served.exact_cache and budget.cache is None:
        notes.append("The config asks for a rounded KV cache, and this command keeps it exact. See --cache fp8.")
    return ServeOptions(options + model.family.serve_options(has_tower=served.has_tower), notes)


def _enough_gpus(served: Served, budget: ServingBudget, gpus: Gpus) -> Gpus | None:
    """More of the same cards, if these cannot hold the weights: a conversion may be larger than what was budgeted."""
    if not (share := served.share(budget, gpus)) or share.cache_tokens:
        return None
    more = (replace(gpus, count=count) for count in larger_counts(gpus.count))
    return next((each for each in more if (share := served.share(budget, each)) and share.spare_bytes >= 0), None)


def _memory_options(served: Served, budget: ServingBudget, gpus: Gpus) -> list[Option]:
    """The limits that the estimate of memory assumes. With no budget and room to spare, vLLM's defaults are faster."""
    by_default = (served.share(replace(budget, utilization=share), gpus) for share in (_VLLM_UTILIZATION, None))
    is_tight = any(each and each.cache_tokens < served.build.model.architecture.longest_context for each in by_default)
    utilization = "--gpu-memory-utilization", str(budget.utilization or gpus.default_utilization)
    if budget.gpus is None and not is_tight:
        return [utilization] if budget.utilization or gpus.default_utilization < _VLLM_UTILIZATION else []
    sequences = max(budget.concurrency or 1, _FEWEST_SEQUENCES)
    batched = max(BATCHED_TOKENS, sequences)  # vLLM wants a token for each sequence
    return [("--max-num-seqs", str(sequences)), ("--max-num-batched-tokens", str(batched)), utilization]


def _cache_options(served: Served, budget: ServingBudget, gpus: Gpus) -> list[Option]:
    cache, indexer_cache = budget.caches
    dtype = "fp8" if cache is Cache.FP8 else served.exact_cache
    options: list[Option] = [("--kv-cache-dtype", dtype)] if dtype else []
    has_indexer = bool(served.build.model.architecture.indexer)
    if has_indexer and indexer_cache is Cache.FP8:
        options.append(("--attention-config.indexer_kv_dtype", "fp8"))
    # FlashInfer multiplies even a BF16 cache by the scales that were loaded.
    has_unused_scales = served.always_loads_cache_scales and cache is not Cache.FP8
    if has_unused_scales or (has_indexer and _needs_triton(budget, gpus)):
        options.append(("--attention-backend", _TRITON))
    return options


def _draft_options(budget: ServingBudget, gpus: Gpus) -> list[Option]:
    """Dotted, so that the user can add a field. The draft does not inherit the model's attention back end."""
    backend = "--speculative-config.attention_backend", _TRITON
    return [("--speculative-config.method", "dspark"), *[backend] * _needs_triton(budget, gpus)]


def _needs_triton(budget: ServingBudget, gpus: Gpus) -> bool:
    # Sparse layers need pages of 128 tokens. With FP8 off SM90 and SM100, vLLM picks FlashInfer, which has none.
    # On SM120 it picks FlashAttention otherwise, whose prefill is reported to give zeros. Triton runs anywhere.
    generation = int(gpus.compute_capability or 0)
    return not (generation in (9, 10) or (generation == 8 and budget.caches[0] is Cache.BF16))
