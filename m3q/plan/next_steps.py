"""What a plan hands on: its file, and the commands that make and serve it."""

import shlex
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from m3q.configs.budget import SERVING_FIELDS, Budget
from m3q.configs.gpus import GIB
from m3q.configs.plan import PLAN_FORMAT, Plan
from m3q.sizing.build import Build
from m3q.sizing.options import LOOPBACK, cache_options, load_options
from m3q.sizing.problem import Problem


def save_open_plan(path: Path, problem: Problem, chosen: Plan) -> None:
    """The widths are left for `quantize` to measure. It needs the GPUs too: one stage of a pipeline could overflow."""
    left_open: dict[str, Any] = {
        "bits": problem.bits,
        "pins": problem.file.written_pins,
        "layers": problem.file.written_layers,
    }
    left_open |= {"mix": problem.mix, "dense_bits": problem.budget.dense_bits or problem.file.dense_bits}
    PLAN_FORMAT.write(path, chosen.to_json() | left_open | ({"serving": _serving(problem)} if problem.gpus else {}))


def commands(problem: Problem, build: Build, source: Mapping[str, Any], plan_file: Path | None) -> dict[str, Any]:
    """`source` is as a manifest describes it."""
    name, budget = str(source.get("name")), problem.budget
    folder = f"{PurePath(name).name}-{problem.bits:.4g}bit"
    flags: dict[str, Any] = {"plan": plan_file}
    if not plan_file:
        flags = {"bits": problem.bits} | _changed(budget, "plan", "dense_bits", "group_size") | _serving(problem)
    flags |= _changed(budget, "mix") | {"lora": source.get("adapter")}
    words = ["m3q", "quantize", f"{name}@{source['revision']}" if source.get("revision") else name]
    for key, value in flags.items():
        words += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])] if value else []
    serve_flags = _serve_flags(problem, build)
    steps = {
        "quantize": [*words, "-o", folder],
        "convert": ["m3q", "convert", folder, "--target", "vllm-native"],
        "serve": ["vllm", "serve", f"{folder}-vllm-native", *serve_flags],
    }
    return {"commands": {step: shlex.join(line) for step, line in steps.items()}, "serve_flags": serve_flags}


def _changed(budget: Budget, *names: str) -> dict[str, Any]:
    return {name: getattr(budget, name) for name in names if getattr(budget, name) != getattr(Budget, name)}


def _serving(problem: Problem) -> dict[str, Any]:
    """`auto` would mean other GPUs on another machine."""
    found, gpus = _changed(problem.budget, *SERVING_FIELDS), problem.gpus
    if gpus and gpus.each_bytes and found["gpus"].strip().lower() == "auto":
        found["gpus"] = f"{gpus.count}x{gpus.each_bytes / GIB + 0.005:.2f}GiB"
    return found if gpus else {}


def _serve_flags(problem: Problem, build: Build) -> list[str]:
    model, options = problem.model, [LOOPBACK]
    if problem.gpus:
        options += problem.layout(build).options + load_options(problem.load, problem.budget.utilization)
    options += cache_options(model.architecture, problem.budget.caches)
    options += model.family.serve_options(
        has_tower=bool(model.tower_numbers) and (problem.budget.vision or not problem.gpus)
    )
    return [word for option in options for word in option]
