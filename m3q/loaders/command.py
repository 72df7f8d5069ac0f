"""`m3q serve`'s command: a checkpoint's options for the GPUs at hand, merged with the user's own."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from m3q.checkpoint.source import Source
from m3q.configs.budget import Cache, ServeSettings, ServingBudget
from m3q.configs.gpus import Gpus
from m3q.configs.manifest import MANIFEST_FILE, Manifest
from m3q.configs.plan_file import PlanFile
from m3q.configs.quantization import MIXED
from m3q.errors import InputError
from m3q.loaders.served_model import SETTINGS_KEY, ServedModel, plan_from, servable_index
from m3q.models.draft import Draft
from m3q.models.index import ModelIndex
from m3q.models.memory import serving_gpus
from m3q.models.serve_options import Served, serve_options
from m3q.models.sizes import Build, extent_of
from m3q.quantize.budget import expert_formats

_SHORT_FLAGS = {"-tp": "--tensor-parallel-size", "-pp": "--pipeline-parallel-size", "-dp": "--data-parallel-size"}
_SHORT_FLAGS |= {"-ep": "--enable-expert-parallel", "-q": "--quantization", "-ac": "--attention-config"}
_SHORT_FLAGS |= {"-n": "--nnodes", "-sc": "--speculative-config"}
_PARALLEL_SIZES = {"--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"}
_OWN_DRAFT = {"--speculative-config", "--speculative-config.method", "--spec-method"}
_BEYOND_THE_ESTIMATE = {"--cpu-offload-gb", "--data-parallel-size", "--kv-cache-memory-bytes"}


def serve_command(name: str, settings: ServeSettings) -> tuple[list[str], list[str]]:
    """The command, and notes on it. Each of the user's `vllm_args` replaces m3q's option of that name."""
    source, given = Source.locate(name), _given_options(settings.vllm_args)
    index = ModelIndex.open(source)
    index = servable_index(name, index.config, index.specs)
    served, budget = Served.of(index), _budget(source, index, settings, given)
    if budget.draft:
        served = replace(served, draft=Draft.beside(source.folder, index.architecture, "give --no-draft"))
    if rounding := settings.rounding:
        if any(flag.startswith("--additional-config") for flag in given):
            raise InputError(
                f'--additional-config would replace the widths. Put "{SETTINGS_KEY}": {json.dumps(rounding)} in it.'
            )
        ServedModel.of(index.config, rounding)  # it refuses what the plugin would
        served = replace(
            served, build=Build.planned(served.build.model, plan_from(rounding, index.config)), has_plugin=True
        )

    options, notes = serve_options(served, budget, _gpus(settings, budget, given))
    if rounding:
        options += [("--quantization", MIXED), ("--additional-config", json.dumps({SETTINGS_KEY: rounding}))]
        notes.append("This is plain rounding, to try the size. `m3q quantize` loses much less at the same size.")
    if source.revision:
        options.append(("--revision", source.revision))
    replaced = _replaced_flags(given)
    kept = [option for option in options if not {_flag(option[0]), option[0].partition(".")[0]} & replaced]
    words = [word for flag, *value in kept for word in (_as_spelled(flag, settings.vllm_args), *value)]
    return ["vllm", "serve", source.name, *words, *settings.vllm_args], notes


def _budget(source: Source, index: ModelIndex, settings: ServeSettings, given: Mapping[str, str]) -> ServingBudget:
    """Return the plan file's serving budget, or else the checkpoint's, with what the command line changes."""
    extent = extent_of(index.architecture)
    budget = PlanFile.load(settings.plan, extent, expert_formats()).serving if settings.plan else None
    if not budget:
        manifest = Manifest.of(source.folder)
        budget = ServingBudget.stored(manifest and manifest.serving, str(source.folder / MANIFEST_FILE))
    if settings.cache is not Cache.AUTO:
        budget = replace(budget, cache=settings.cache, indexer_cache=settings.cache)
    if settings.draft is not None:
        budget = replace(budget, draft=settings.draft)
    if given.keys() & _OWN_DRAFT:
        budget = replace(budget, draft=False)
    if dtype := given.get("--kv-cache-dtype"):
        budget = replace(budget, cache=Cache.FP8 if "fp8" in dtype else Cache.BF16, indexer_cache=budget.caches[1])
    if share := given.get("--gpu-memory-utilization"):
        try:
            budget = replace(budget, utilization=float(share))
        except (ValueError, InputError) as error:
            raise InputError(f"--gpu-memory-utilization is {share!r}. Give a share, such as 0.95.") from error
    return budget


def _gpus(settings: ServeSettings, budget: ServingBudget, given: Mapping[str, str]) -> Gpus | None:
    """Return the GPUs to serve on, or None to take the budget's."""
    gpus = serving_gpus(settings.gpus, budget.gpus)
    if not given.keys() & (_PARALLEL_SIZES | _BEYOND_THE_ESTIMATE):
        return gpus
    gpus = gpus or (Gpus.parse(budget.gpus) if budget.gpus else Gpus(1))
    if sizes := [int(given[flag]) for flag in _PARALLEL_SIZES if given.get(flag, "").isdecimal()]:
        gpus = replace(gpus, count=math.prod(sizes) or 1)
    return replace(gpus, each_bytes=None) if given.keys() & _BEYOND_THE_ESTIMATE else gpus


def _replaced_flags(given: Mapping[str, str]) -> set[str]:
    """Return the flags that m3q must leave out: the user's own, and any that would contradict those."""
    replaced = set(given)
    if replaced & _PARALLEL_SIZES:
        replaced |= {*_PARALLEL_SIZES, "--enable-expert-parallel"}
    if "--attention-config.backend" in given or '"backend"' in given.get("--attention-config", ""):
        replaced.add("--attention-backend")
    if given.get("--distributed-executor-backend") == "ray":
        replaced.add("--nnodes")
    return replaced


def _given_options(passed: Sequence[str]) -> dict[str, str]:
    """Map each flag of the user's to the word that follows it."""
    pairs = zip(passed, [*passed[1:], ""], strict=False)
    return {_flag(word): word.partition("=")[2] or after for word, after in pairs if word.startswith("-")}


def _as_spelled(flag: str, passed: Sequence[str]) -> str:
    """Take the user's short name for a dotted option. vLLM merges its fields only if they are all spelled alike."""
    name, dot, field = flag.partition(".")
    shorts = (word.partition(".")[0] for word in passed if "." in word)
    return next((short for short in shorts if dot and _SHORT_FLAGS.get(short) == name), name) + dot + field


def _flag(word: str) -> str:
    """The option that a word sets, however it is spelled. A dotted one sets a single field."""
    flag, dot, field = word.partition("=")[0].replace("_", "-").replace("--no-", "--", 1).partition(".")
    return _SHORT_FLAGS.get(flag, flag) + dot + field
