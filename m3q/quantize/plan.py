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
from m3q.configs.recipe import PRESETS, Effort, Engine, Recipe
from m3q.errors import InputError
from m3q.formats.table import format_named
from m3q.models.bandwidth import bytes_per_token, tokens_per_second_ceiling
from m3q.models.index import quantization_section, with_side_file
from m3q.models.roles import MXFP8_KINDS
from m3q.models.serve_options import Served, ServeOptions, serve_options
from m3q.models.sizes import Build
from m3q.quantize.budget import Problem
from m3q.quantize.candidates import Candidate, least_loss, measured_candidates, open_problems
from m3q.quantize.device import CUDA_OVERHEAD
from m3q.quantize.needs import Needs, stream_names
from m3q.quantize.plan_files import (
    curve_svg,
    is_replaceable,
    loss_curve,
    open_plan,
    require_writable,
    write_own,
)
from m3q.quantize.shortfall import shortfall

_NEAR = 0.02  # bits: whole experts seldom add up to the ceiling itself
# From docs/benchmarks.md: an M3 layer on an H100 alone, and with its share of the start-up of a two-layer run.
_SECONDS_FOR_A_LAYER, _WEIGHTS_IN_THAT_LAYER = (24, 55), 128 * 3 * 6144 * 3072
_PASSES = 3
_ESTIMATES = ["each_gpu", "quantizing", "predicted_loss", "curve", "relative_loss", "tokens_per_second_ceiling"]


def plan(
    name: str, budget: Budget, output: Path | None, measurement: Path | None, plot: Path | None, *, progress: Progress
) -> dict[str, Any]:
    """docs/plan.md describes each field."""
    source = Source.locate(name, only_descriptions=True)
    config, manifest = with_side_file(read_config(source.folder), source.folder), Manifest.of(source.folder)
    original = manifest.source if manifest else source.describe()
    if manifest and not budget.group_size and not budget.plan:  # its measurement holds for its own
        budget = replace(budget, group_size=manifest.group_size)
    problems, refusals = open_problems(config, budget, manifest.expert_format if manifest else None)
    model = replace(problems[0].model, source_bytes=original.get("total_bytes"))
    require_writable(output, plot, source)
    problems = [replace(problem, model=model).with_draft(source.folder) for problem in problems]
    found = measured_candidates(problems, measurement, source, progress)
    usual, best = found[0], least_loss(found)
    # What `quantize` makes of the same flags, or of the plan file. Programs count on it, so it is the top level.
    followed = next((each for each in found if output and not manifest and each.is_measured), usual)
    followed = followed if followed.fits or not best.fits else best
    # A second budget stays in its checkpoint's format, and a file in its own unless it would be the same for both.
    is_bound = manifest or (output and (best.problem.measurement or best.problem.limits != followed.problem.limits))
    recommended = followed if is_bound else best
    problem = recommended.problem
    for note in problem.notes:
        progress.say(note)
    if plot and not problem.measurement:
        raise InputError("--plot needs a measurement. Name an output of `m3q quantize`, or give --measurement.")

    formats = {each.problem.format: _describe(each, best) for each in found}
    output = output if recommended.fits else None
    saved = followed if output else recommended
    plot = _write_files(saved, formats[saved.problem.format]["curve"], output, plot)
    serving, obstacle = planned_options(problem, recommended.build), missing_original(source, config, manifest)
    for note in serving.notes if recommended.fits else ():
        progress.say(note)
    steps = commands(problem, recommended.build, original, output, serving.flags)

    top = formats[followed.problem.format]
    only = f"Only {problem.format} fits, so quantize needs --format {problem.format}."
    return {
        "source": original.get("name"),
        **top,
        "advice": top["advice"] or obstacle or (None if usual.fits or output else only),
        "formats": formats | {key: {"format": key, "fits": False, "advice": why} for key, why in refusals.items()},
        "recommended": problem.format if recommended.fits else None,
        "gpus": _describe_gpus(problem),
        "source_fits": problem.source_fits,
        "alternatives": _alternatives(usual.problem),
        "estimates": _ESTIMATES,
        "output": output and str(output),
        "plot": plot and str(plot),
        "commands": dict.fromkeys(steps) if obstacle else steps,
        "serve_flags": serving.flags,
    }


def _describe(candidate: Candidate, best: Candidate) -> dict[str, Any]:
    problem, build, measurement = candidate.problem, candidate.build, candidate.problem.measurement
    return {
        "format": problem.format,
        **_fit(problem, build),
        "advice": None if candidate.fits else shortfall(problem),
        "bits": problem.bits,
        "expert_bits": candidate.plan.expert_bits,
        "widths": candidate.plan.bit_width_shares(),
        "dense_widths": build.dense_widths,
        "dense_widths_assumed": problem.has_auto_dense_bits and not (measurement and measurement.dense),
        "relative_loss": (candidate.loss / best.loss if best.loss else 1.0) if candidate.fits else None,
        "predicted_loss": candidate.loss if measurement else None,
        "measured_format": candidate.measured_format,
        "curve": loss_curve(problem, measurement.layers) if measurement else None,
        "quantizing": quantizing_needs(build, problem.source_bytes),
    }


def _describe_gpus(problem: Problem) -> dict[str, Any] | None:
    if not (gpus := problem.gpus):
        return None
    usable = round(gpus.usable_bytes(problem.budget.utilization) or 0)
    load = asdict(problem.load) | {"draft": bool(problem.draft)}
    return {**asdict(gpus), "has_fp8": gpus.has_fp8, "usable_bytes": usable, **load}


def _fit(problem: Problem, build: Build) -> dict[str, Any]:
    share, gpus = problem.share(build), problem.gpus
    return build.sizes | {
        "fits": problem.fits(build) and build.expert_bits <= (problem.budget.bits or math.inf) + 1e-9,
        "each_gpu": share and asdict(share),
        "bytes_per_token": bytes_per_token(build),
        "tokens_per_second_ceiling": gpus and tokens_per_second_ceiling(build, problem.layout(build), gpus),
    }


def _alternatives(problem: Problem) -> list[dict[str, Any]]:
    beside = {"bf16": {}, "mxfp8": dict.fromkeys(MXFP8_KINDS, format_named("mxfp8").scheme())}
    return [
        {"target": target, "dense_format": name}
        | _fit(problem, Build.uniform(problem.model, format_named(target).scheme(), others))
        for target in ("nvfp4", "mxfp4")
        for name, others in beside.items()
    ]


def _write_files(
    candidate: Candidate, curve: Sequence[Mapping[str, Any]] | None, output: Path | None, plot: Path | None
) -> Path | None:
    """Write the plan file and the plot, and return the plot's path. It goes beside the file unless it is named."""
    if output:
        is_solved = candidate.problem.measurement or candidate.problem.is_settled
        content = candidate.plan.to_json() if is_solved else open_plan(candidate.problem, candidate.plan)
        write_own(output, PLAN_FORMAT.encode(content))
    if not plot and output and curve and output.suffix.lower() != ".svg" and is_replaceable(output.with_suffix(".svg")):
        plot = output.with_suffix(".svg")
    if plot and curve:
        write_own(plot, curve_svg(curve, candidate.build.total_bytes, candidate.loss))
    return plot


def planned_options(problem: Problem, build: Build) -> ServeOptions:
    """The options of `vllm serve` that the finished checkpoint will get from its stored budget."""
    served = Served(build, problem.needs_plugin, has_tower=bool(problem.model.tower_numbers), draft=problem.draft)
    return serve_options(served, ServingBudget.stored(problem.serving, "The plan"), problem.gpus)


def commands(
    problem: Problem, build: Build, source: Mapping[str, Any], plan_file: Path | None, serve_flags: Sequence[str]
) -> dict[str, str]:
    """The commands that quantize, convert and serve this plan. `source` is as a manifest describes it."""
    name, budget = str(source.get("name")), problem.budget
    label = _label(problem, build, is_solved=bool(plan_file and problem.measurement))
    folder = f"{PurePath(name).name}-{label}{format_suffix(problem.format)}"
    flags: dict[str, Any] = {"plan": plan_file}
    if not plan_file:
        flags = problem.limits | {key: getattr(budget, key) for key in ("plan", "dense_bits", "group_size")}
        flags |= budget.given
    flags |= {"format": None if problem.format == DEFAULT_FORMAT else problem.format}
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


def _label(problem: Problem, build: Build, is_solved: bool) -> str:
    """Name an output by its bits, or by its budget if the measuring pass has yet to decide those."""
    if not (is_solved or problem.limits["bits"]):
        cards = problem.budget.gpus and problem.budget.gpus.partition("@")[0]
        return Recipe(gpus=cards, size=problem.budget.size).label
    bits = problem.bits if problem.bits - build.expert_bits < _NEAR else build.expert_bits
    return f"{bits:.4g}bit"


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
    if estimates := build.experts.format.estimates(build.experts):
        layers *= estimates.tuning_time
    return {
        "source_bytes": source_bytes,
        "read_bytes": _PASSES * source_bytes,
        "disk_bytes": needs.disk(build.total_bytes, preset.measured_windows * preset.seq_len),
        "gpu_bytes": needs.working(needs.group_within(float("inf"))) + CUDA_OVERHEAD,
        "host_bytes": needs.host(build.total_bytes, beside_gpu=True),
        "seconds_range": [round(layers * seconds) for seconds in _SECONDS_FOR_A_LAYER],
    }
