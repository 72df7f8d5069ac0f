"""`m3q plan`, from the top."""

import shlex
from dataclasses import asdict
from pathlib import Path, PurePath
from typing import Any

from m3q.checkpoint.reader import read_config
from m3q.checkpoint.source import Source
from m3q.checkpoint.work import require_outside
from m3q.configs.budget import Budget, Mix
from m3q.configs.manifest import Manifest
from m3q.configs.plan import PLAN_FORMAT
from m3q.configs.progress import Progress
from m3q.configs.scheme import MXFP4, MXFP8, NVFP4
from m3q.errors import InputError
from m3q.models.roles import DENSE_KINDS, Kind
from m3q.plan.curve import find_measurement, load_costs, loss_curve, save_plot
from m3q.plan.forecast import quantizing_needs
from m3q.sizing.advice import shortfall
from m3q.sizing.build import Build
from m3q.sizing.options import LOOPBACK, cache_options, load_options
from m3q.sizing.problem import Problem
from m3q.sizing.solve import predicted_loss


def plan(
    name: str, budget: Budget, output: Path | None, measurement: Path | None, plot: Path | None, *, progress: Progress
) -> dict[str, Any]:
    """docs/plan.md describes each field."""
    source = Source.locate(name, only_descriptions=True)
    config, manifest = read_config(source.folder), Manifest.of(source.folder)
    problem = Problem.of(config, budget)
    for path in filter(None, (output, plot)):
        _require_replaceable(path, source)
    if measurement := measurement or find_measurement(source.name, source.folder):
        progress.say(f"Solving with the measurement in {measurement}.")
    elif plot:
        raise InputError("--plot needs a measurement. Name an output of `m3q quantize`, or give --measurement.")
    costs = load_costs(measurement, problem) if measurement else None
    chosen = problem.plan(costs)
    build = Build.planned(problem.model, chosen)

    result = {
        "source": manifest.source["name"] if manifest else source.name,
        **_fit(problem, build),
        "bits": problem.bits,
    }
    result |= {"advice": None if result["fits"] else shortfall(problem), "widths": chosen.width_shares()}
    result |= {
        "gpus": problem.gpus and {**asdict(problem.gpus), **asdict(problem.load)},
        "expert_bits": chosen.expert_bits,
    }
    result |= {"alternatives": _alternatives(problem), "quantizing": quantizing_needs(build, config)}
    if manifest:  # its config describes the output, and not the source
        result["quantizing"] |= {"source_bytes": (size := manifest.source["total_bytes"]), "read_bytes": 3 * size}
    result |= {
        "serve_flags": _serve_flags(problem, build),
        "estimates": ["each_gpu", "quantizing", "predicted_loss", "curve"],
    }
    result |= {
        "predicted_loss": costs and predicted_loss(costs, chosen.layers),
        "curve": costs and loss_curve(problem, costs),
    }

    if output and result["fits"]:
        if costs or problem.is_settled:
            chosen.save(output)
        else:  # the widths are left open, for `quantize` to measure
            open_widths = {
                "bits": problem.bits,
                "pins": problem.file.written_pins,
                "layers": problem.file.written_layers,
            }
            PLAN_FORMAT.write(output, chosen.to_json() | open_widths)
    plot = plot or (
        output.with_suffix(".svg") if output and costs and not output.with_suffix(".svg").exists() else None
    )
    if plot:
        save_plot(plot, result["curve"], build.total_bytes, result["predicted_loss"])
    result |= {"output": str(output) if output and result["fits"] else None, "plot": plot and str(plot)}
    return result | {"commands": _commands(result, budget)}


def _commands(found: dict[str, Any], budget: Budget) -> dict[str, str]:
    folder = f"{PurePath(found['source']).name}-{found['bits']:.4g}bit"
    kept = {"--plan": budget.plan, "--dense-bits": budget.dense_bits, "--group-size": budget.group_size}
    widths = {"--plan": found["output"]} if found["output"] else {"--bits": found["bits"], **kept}
    widths["--mix"] = budget.mix if budget.mix is Mix.LAYER else None
    words = [str(word) for pair in widths.items() if pair[1] for word in pair]
    return {
        "quantize": shlex.join(["m3q", "quantize", found["source"], *words, "-o", folder]),
        "serve": shlex.join(["vllm", "serve", folder, *found["serve_flags"]]),
    }


def _require_replaceable(path: Path, source: Source) -> None:
    require_outside(path, source.folder)
    if path.exists() and path.suffix != ".svg":
        try:
            PLAN_FORMAT.read(path)
        except InputError as error:
            raise InputError(
                f"{path} is there already, and is not a plan that m3q can replace. Name another."
            ) from error


def _fit(problem: Problem, build: Build) -> dict[str, Any]:
    share = problem.share(build)
    sizes = {key: getattr(build, key) for key in ("expert_bits", "stored_bits", "total_bytes")}
    return sizes | {"fits": problem.fits(build), "each_gpu": share and asdict(share)}


def _alternatives(problem: Problem) -> list[dict[str, Any]]:
    beside = {"bf16": {}, "mxfp8": dict.fromkeys(DENSE_KINDS | {Kind.INDEXER}, MXFP8)}
    return [
        {"target": target, "dense_format": name, **_fit(problem, Build.uniform(problem.model, scheme, others))}
        for target, scheme in (("nvfp4", NVFP4), ("mxfp4", MXFP4))
        for name, others in beside.items()
    ]


def _serve_flags(problem: Problem, build: Build) -> list[str]:
    model, options = problem.model, [LOOPBACK]
    if problem.gpus:
        options += problem.layout(build).options + load_options(problem.load, problem.budget.utilization)
    options += cache_options(model.architecture, problem.budget.caches)
    options += model.family.serve_options(
        has_tower=bool(model.tower_numbers) and (problem.budget.vision or not problem.gpus)
    )
    return [word for option in options for word in option]
