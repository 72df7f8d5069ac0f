"""The `vllm serve` command for a checkpoint, on the GPUs at hand."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from m3q.checkpoint.reader import read_config
from m3q.checkpoint.source import Source
from m3q.configs.auto_round import AUTO_ROUND, MIXED
from m3q.configs.gpus import Gpus
from m3q.configs.serve import Cache
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.loaders.preflight import servable_survey
from m3q.loaders.served_model import SETTINGS_KEY, ServedModel, plan_from
from m3q.models.inventory import quantization_section
from m3q.sizing.build import Blueprint, Build
from m3q.sizing.layout import Layout
from m3q.sizing.options import LOOPBACK, cache_options

_TIGHT = 0.8  # of the GPUs' memory in weights. vLLM uses about 0.9 in all, so this leaves the caches a tenth.
_SHORT_FLAGS = {"-tp": "--tensor-parallel-size", "-pp": "--pipeline-parallel-size", "-dp": "--data-parallel-size"}
_SHORT_FLAGS |= {"-ep": "--enable-expert-parallel", "-q": "--quantization", "-ac": "--attention-config"}
_PARALLEL_SIZES = {"--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"}


def serve_command(
    name: str, gpus: Gpus, cache: Cache, rounding: Mapping[str, Any], passed: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The command, and notes on it. `rounding` has the settings for rounding on load. What is `passed` wins."""
    source = Source.locate(name)
    config = read_config(source.folder)
    survey, options, notes = servable_survey(name, config, source.specs()), [LOOPBACK], []
    has_plugin = bool(rounding) or quantization_section(config).get("quant_method") in (AUTO_ROUND, MIXED)
    build = Build.stored(survey)
    if rounding:
        ServedModel.of(config, rounding)  # it refuses what the plugin would
        build = Build.planned(Blueprint.of(config), plan_from(rounding, config))
        options += [("--quantization", MIXED), ("--additional-config", json.dumps({SETTINGS_KEY: rounding}))]
        notes.append("This is plain rounding, to try the size. `m3q quantize` loses much less at the same size.")
    if source.revision:
        options.append(("--revision", source.revision))

    given = _given_options(passed)
    if rounding and any(flag.startswith("--additional-config") for flag in given):
        raise InputError(
            f'--additional-config would replace the widths. Put "{SETTINGS_KEY}": {json.dumps(rounding)} in it.'
        )
    if sizes := [int(given[flag]) for flag in _PARALLEL_SIZES if given.get(flag, "").isdecimal()]:
        gpus = replace(gpus, count=math.prod(sizes))
    else:
        options += Layout.choose(build, gpus.count, has_plugin).options
    size, memory = build.total_bytes, gpus.count * (gpus.each_bytes or math.inf)
    if size > memory:
        notes.append(f"{size_text(size)} of weights will not fit in {size_text(memory)} of GPU memory.")
    if cache is Cache.AUTO and gpus.has_fp8 and size > _TIGHT * memory:
        cache = Cache.FP8
        notes.append("The weights leave little room, so the caches are FP8. --cache bf16 keeps them exact.")
    options += cache_options(survey.architecture, (cache, cache))
    options += survey.family.serve_options(has_tower=bool(survey.vision_tensors))
    words = [
        word
        for option in options
        if not {_flag(option[0]), option[0].partition(".")[0]} & given.keys()
        for word in option
    ]
    return ["vllm", "serve", source.name, *words, *passed], notes


def _given_options(passed: Sequence[str]) -> dict[str, str]:
    """Each flag, with what follows it."""
    pairs = zip(passed, [*passed[1:], ""], strict=False)
    return {_flag(word): word.partition("=")[2] or after for word, after in pairs if word.startswith("-")}


def _flag(word: str) -> str:
    """The option that a word sets, however it is spelled. A dotted one sets a single field."""
    flag, dot, field = word.partition("=")[0].replace("_", "-").replace("--no-", "--", 1).partition(".")
    return _SHORT_FLAGS.get(flag, flag) + dot + field
