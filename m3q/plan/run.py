"""`m3q plan`, from the top."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from m3q.checkpoint.reader import read_config
from m3q.checkpoint.source import Source
from m3q.configs.budget import Budget
from m3q.configs.manifest import Manifest
from m3q.configs.progress import Progress
from m3q.configs.scheme import MXFP4, MXFP8, NVFP4
from m3q.errors import InputError
from m3q.models.inventory import with_side_file
from m3q.models.roles import MXFP8_KINDS
from m3q.plan.curve import find_costs, loss_curve, save_plot
from m3q.plan.files import is_replaceable, remember, require_writable, save_open_plan
from m3q.plan.forecast import quantizing_needs
from m3q.plan.next_steps import commands, missing_original, planned_options
from m3q.sizing.advice import shortfall
from m3q.sizing.build import Build
from m3q.sizing.problem import Problem
from m3q.sizing.solve import predicted_loss


def plan(
    name: str, budget: Budget, output: Path | None, measurement: Path | None, plot: Path | None, *, progress: Progress
) -> dict[str, Any]:
    """docs/plan.md describes each field."""
    source = Source.locate(name, only_descriptions=True)
    config, manifest = with_side_file(read_config(source.folder), source.folder), Manifest.of(source.folder)
    original = manifest.source if manifest else source.describe()
    if manifest and not budget.group_size and not budget.plan:  # its measurement holds for its own
        budget = replace(budget, group_size=manifest.group_size)
    problem = Problem.of(config, budget)
    problem = replace(problem, model=replace(problem.model, source_bytes=original.get("total_bytes")))
    require_writable(output, plot, source)
    for note in problem.notes:
        progress.say(note)
    costs = find_costs(measurement, source, problem, progress)
    if plot and not costs:
        raise InputError("--plot needs a measurement. Name an output of `m3q quantize`, or give --measurement.")
    chosen = problem.plan(costs)
    build = Build.planned(problem.model, chosen)
    fit, output = _fit(problem, build), output if problem.fits(build) else None
    loss, curve = (predicted_loss(costs, chosen.layers), loss_curve(problem, costs)) if costs else (None, None)

    if output and (costs or problem.is_settled):
        chosen.save(output)
    elif output:
        save_open_plan(output, problem, chosen)
    if not plot and output and curve and output.suffix.lower() != ".svg" and is_replaceable(output.with_suffix(".svg")):
        plot = output.with_suffix(".svg")
    if plot and curve and loss is not None:
        save_plot(plot, curve, build.total_bytes, loss)
    for path in filter(None, (output, plot)):
        remember(path)

    serving, obstacle = planned_options(problem, build), missing_original(source, config, manifest)
    for note in serving.notes if fit["fits"] else ():
        progress.say(note)
    steps = commands(problem, build, original, output, serving.flags)
    return {
        "source": original.get("name"),
        **fit,
        "expert_bits": chosen.expert_bits,
        "bits": problem.bits,
        "advice": obstacle if fit["fits"] else shortfall(problem),
        "widths": chosen.width_shares(),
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
    beside = {"bf16": {}, "mxfp8": dict.fromkeys(MXFP8_KINDS, MXFP8)}
    return [
        {"target": target, "dense_format": name, **_fit(problem, Build.uniform(problem.model, scheme, others))}
        for target, scheme in (("nvfp4", NVFP4), ("mxfp4", MXFP4))
        for name, others in beside.items()
    ]
