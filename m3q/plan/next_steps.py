"""The commands that make and serve a plan."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from m3q.checkpoint.reader import CONFIG_FILE, read_config
from m3q.checkpoint.source import Source
from m3q.configs.auto_round import AUTO_ROUND, MIXED
from m3q.configs.manifest import Manifest
from m3q.configs.serve import ServingBudget
from m3q.models.inventory import quantization_section, with_side_file
from m3q.sizing.build import Build
from m3q.sizing.command import Served, ServeOptions, serve_options
from m3q.sizing.problem import Problem

_NEAR = 0.02  # bits: whole experts seldom add up to the ceiling itself


def planned_options(problem: Problem, build: Build) -> ServeOptions:
    """Those that the finished checkpoint will get from its stored budget."""
    served = Served(build, problem.needs_plugin, has_tower=bool(problem.model.tower_numbers))
    return serve_options(served, ServingBudget.stored(problem.serving, "The plan"), problem.gpus)


def commands(
    problem: Problem, build: Build, source: Mapping[str, Any], plan_file: Path | None, serve_flags: Sequence[str]
) -> dict[str, str]:
    """`source` is as a manifest describes it."""
    name, budget = str(source.get("name")), problem.budget
    bits = problem.bits if problem.bits - build.expert_bits < _NEAR else build.expert_bits
    folder = f"{PurePath(name).name}-{bits:.4g}bit"
    flags: dict[str, Any] = {"plan": plan_file}
    if not plan_file:
        flags = {"bits": problem.bits} | {key: getattr(budget, key) for key in ("plan", "dense_bits", "group_size")}
        flags |= budget.given
    flags |= {"mix": budget.mix, "lora": source.get("adapter")}
    words = ["m3q", "quantize", f"{name}@{source['revision']}" if source.get("revision") else name]
    for key, value in flags.items():
        words += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])] if value else []
    steps = {
        "quantize": [*words, "-o", folder],
        "convert": ["m3q", "convert", folder, "--target", "vllm-native"],
        "serve": ["vllm", "serve", f"{folder}-vllm-native", *serve_flags],
    }
    return {step: shlex.join(line) for step, line in steps.items()}


def missing_original(source: Source, config: Mapping[str, Any], manifest: Manifest | None) -> str | None:
    """Why `quantize` has nothing to start from, if that is so."""
    name, way_out = source.name, "To make this plan, run `m3q plan` on the unquantized model."
    if manifest:
        name = manifest.source["name"]
        if not manifest.source.get("revision"):
            if not Path(name, CONFIG_FILE).is_file():
                return f"The model that this one was made from, {name}, is not here. {way_out}"
            config = with_side_file(read_config(Path(name)), Path(name))
        elif manifest.group_size:  # `quantize` has taken it once
            return None
    if not _is_packed(config):
        return None
    return (
        f"{name} is packed as integers already, and rounding twice adds the errors up. {way_out} "
        "`m3q serve --print --gpus` says whether this one fits as it is."
    )


def _is_packed(config: Mapping[str, Any]) -> bool:
    declared = quantization_section(config)
    if declared.get("quant_method") == "compressed-tensors":
        return "'type': 'int'" in str(declared.get("config_groups"))
    return declared.get("quant_method") in (AUTO_ROUND, MIXED, "gptq", "awq")
