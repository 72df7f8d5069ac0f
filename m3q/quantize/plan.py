"""`m3q plan`: what fits a budget, what making it takes, and the commands that make and serve it."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path, PurePath
from typing import Any

from m3q.checkpoint.reader import CONFIG_FILE, read_config
from m3q.checkpoint.source import Source
from m3q.configs.budget import Budget, ServingBudget
from m3q.configs.manifest import Manifest
from m3q.configs.plan import DEFAULT_FORMAT, PLAN_FORMAT, format_suffix
from m3q.configs.progress import Progress
from m3q.configs.quantization import AUTO_ROUND, MIXED
from m3q.configs.recipe import PRESETS, Effort, Engine
from m3q.errors import InputError
from m3q.formats.table import format_named
from m3q.models.index import quantization_section, with_side_file
from m3q.models.roles import MXFP8_KINDS
from m3q.models.serve_options import Served, ServeOptions, serve_options
from m3q.models.sizes import Build
from m3q.quantize.budget import Problem, shortfall
from m3q.quantize.device import CUDA_OVERHEAD
from m3q.quantize.needs import Needs, stream_names
from m3q.quantize.plan_files import (
    curve_svg,
    find_measurement,
    is_replaceable,
    loss_curve,
    open_plan,
    require_writable,
    write_own,
)

_NEAR = 0.02  # bits: whole experts seldom add up to the ceiling itself
# From docs/benchmarks.md: an M3 layer on an H100 alone, and with its share of the start-up of a two-layer run.
_SECONDS_FOR_A_LAYER, _WEIGHTS_IN_THAT_LAYER = (24, 55), 128 * 3 * 6144 * 3072
_PASSES = 3


def plan(
    name: str, budget: Budget, output: Path | None, measurement: Path | None, plot: Path | None, *, progress: Progress
) -> dict[str, Any]:
    """docs/plan.md describes each field."""
    source = Source.locate(name, only_descriptions=True)
    config, manifest = with_side_file(read_config(source.folder), source.folder), Manifest.of(source.folder)
    original = manifest.source if manifest else source.describe()
    if manifest and not budget.group_size and not budget.plan:  # its measurement holds for its own
        budget = replace(budget, group_size=manifest.group_size)
    if manifest and budget.format is None and not budget.plan:
        budget = replace(budget, format=manifest.expert_format)
    problem = Problem.of(config, budget)
    problem = replace(problem, model=replace(problem.model, source_bytes=original.get("total_bytes")))
    require_writable(output, plot, source)
    problem = replace(problem, measurement=find_measurement(measurement, source, problem, progress))
    for note in problem.notes:
        progress.say(note)
    costs = problem.measurement.layers if problem.measurement else None
    if plot and not costs:
        raise InputError("--plot needs a measurement. Name an output of `m3q quantize`, or give --measurement.")
    chosen = problem.plan(costs)
    build = Build.planned(problem.model, chosen)
    fit, output = _fit(problem, build), output if problem.fits(build) else None
    loss = problem.loss(chosen)
    curve = loss_curve(problem, costs) if costs else None

    if output:
        content = chosen.to_json() if costs or problem.is_settled else open_plan(problem, chosen)
        write_own(output, PLAN_FORMAT.encode(content))
    if not plot and output and curve and output.suffix.lower() != ".svg" and is_replaceable(output.with_suffix(".svg")):
        plot = output.with_suffix(".svg")
    if plot and curve and loss is not None:
        write_own(plot, curve_svg(curve, build.total_bytes, loss))

    serving, obstacle = planned_options(problem, build), missing_original(source, config, manifest)
    for note in serving.notes if fit["fits"] else ():
        progress.say(note)
    steps = commands(problem, build, original, output, serving.flags)
    return {
        "source": original.get("name"),
        **fit,
        "format": problem.format,
        "expert_bits": chosen.expert_bits,
        "bits": problem.bits,
        "advice": obstacle if fit["fits"] else shortfall(problem),
        "widths": chosen.bit_width_shares(),
        "gpus": problem.gpus and {**asdict(problem.gpus), "has_fp8": problem.gpus.has_fp8, **asdict(problem.load)},
        "source_fits": problem.source_fits,
        "alternatives": _alternatives(problem),
        "quantizing": quantizing_needs(build, problem.source_bytes),
        "predicted_loss": loss,
        "curve": curve,
        "estimates": ["each_gpu", "quantizing", "predicted_loss", "curve"],
        "output": output and str(output),
        "plot": plot and str(plot),
        "commands": dict.fromkeys(steps) if obstacle else steps,
        "serve_flags": serving.flags,
    }


def _fit(problem: Problem, build: Build) -> dict[str, Any]:
    share = problem.share(build)
    fits = problem.fits(build) and build.expert_bits <= (problem.budget.bits or math.inf) + 1e-9
    return build.sizes | {"fits": fits, "each_gpu": share and asdict(share)}


def _alternatives(problem: Problem) -> list[dict[str, Any]]:
    beside = {"bf16": {}, "mxfp8": dict.fromkeys(MXFP8_KINDS, format_named("mxfp8").scheme())}
    return [
        {"target": target, "dense_format": name, **_fit(problem, Build.uniform(problem.model, scheme, others))}
        for target, scheme in ((key, format_named(key).scheme()) for key in ("nvfp4", "mxfp4"))
        for name, others in beside.items()
    ]


def planned_options(problem: Problem, build: Build) -> ServeOptions:
    """The options of `vllm serve` that the finished checkpoint will get from its stored budget."""
    served = Served(build, problem.needs_plugin, has_tower=bool(problem.model.tower_numbers))
    return serve_options(served, ServingBudget.stored(problem.serving, "The plan"), problem.gpus)


def commands(
    problem: Problem, build: Build, source: Mapping[str, Any], plan_file: Path | None, serve_flags: Sequence[str]
) -> dict[str, str]:
    """The commands that quantize, convert and serve this plan. `source` is as a manifest describes it."""
    name, budget = str(source.get("name")), problem.budget
    bits = problem.bits if problem.bits - build.expert_bits < _NEAR else build.expert_bits
    folder = f"{PurePath(name).name}-{bits:.4g}bit{format_suffix(problem.format)}"
    flags: dict[str, Any] = {"plan": plan_file}
    if not plan_file:
        flags = problem.limits | {key: getattr(budget, key) for key in ("plan", "dense_bits", "group_size")}
        flags |= {"format": None if problem.format == DEFAULT_FORMAT else problem.format} | budget.given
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
        f"{name} is packed already, and rounding twice adds the errors up. {way_out} "
        "`m3q serve --print --gpus` says whether this one fits as it is."
    )


def _is_packed(config: Mapping[str, Any]) -> bool:
    declared = quantization_section(config)
    if declared.get("quant_method") == "compressed-tensors":
        return "'type': 'int'" in str(declared.get("config_groups"))
    return declared.get("quant_method") in (AUTO_ROUND, MIXED, "gptq", "awq")


def quantizing_needs(build: Build, source_bytes: int) -> dict[str, Any]:
    architecture, preset = build.model.architecture, PRESETS[Effort.STANDARD]
    streams, tokens = len(stream_names(preset, Engine.M3Q)), preset.samples * preset.seq_len
    needs = Needs(
        architecture, preset, Engine.M3Q, streams, tokens, itemsize=2, batch_factor=build.experts.format.batch_factor
    )
    layers = architecture.expert_weights / _WEIGHTS_IN_THAT_LAYER
    return {
        "source_bytes": source_bytes,
        "read_bytes": _PASSES * source_bytes,
        "disk_bytes": needs.disk(build.total_bytes, preset.measured_windows * preset.seq_len),
        "gpu_bytes": needs.working(needs.group_within(float("inf"))) + CUDA_OVERHEAD,
        "host_bytes": needs.host(build.total_bytes, beside_gpu=True),
        "seconds_range": [round(layers * seconds) for seconds in _SECONDS_FOR_A_LAYER],
    }
