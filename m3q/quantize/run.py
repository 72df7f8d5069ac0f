"""`m3q quantize`, from the top."""

import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from m3q import __version__
from m3q.checkpoint.reader import CONFIG_FILE
from m3q.checkpoint.work import WorkFolder
from m3q.checkpoint.writer import write_index
from m3q.configs.manifest import MANIFEST_FILE, MEASUREMENT_FILE, PLAN_FILE, Manifest
from m3q.configs.measurement import LayerCosts, Measurement
from m3q.configs.recipe import Engine, Recipe
from m3q.configs.stored import write_json
from m3q.configs.units import size_text
from m3q.models.roles import Kind
from m3q.quantize import preflight
from m3q.quantize.job import Job, prepare
from m3q.quantize.layers import quantize_layers, stream_names
from m3q.quantize.measure import measure
from m3q.quantize.output import Output
from m3q.quantize.progress import Progress


@torch.no_grad()
def quantize(
    source: str, recipe: Recipe, folder: Path | None, *, overwrite: bool = False, progress: Progress
) -> tuple[Path, Manifest]:
    job = prepare(source, recipe, folder, progress)
    with WorkFolder.locked(job.folder) as work:
        if finished := work.finished_result(job.settings, overwrite):
            progress.say(f"{job.folder} already holds this result. --overwrite makes it again.")
            return job.folder, finished
        _require_room(job, work)
        work.begin(job.settings, overwrite)
        _stage_what_passes_through(job, work)

        costs = _measure(job, work, progress)
        output = Output(job.model, job.plan(costs))
        progress.say(
            f"Plan: {output.plan.expert_bits:.3f} bits an expert weight, {size_text(output.total_bytes)} in all."
        )
        reports = quantize_layers(job.stream, job.windows, output, recipe, job.preset, work, progress)

        write_index(work.staged, output.shards)
        output.plan.save(work.staged / PLAN_FILE)
        write_json(work.staged / CONFIG_FILE, output.config())
        manifest = _manifest(job, output, reports, costs, sorted({*work.staged_files(), MANIFEST_FILE}))
        manifest.save(work.staged / MANIFEST_FILE)
        work.publish()
    return job.folder, manifest


def _require_room(job: Job, work: WorkFolder) -> None:
    device, streams = job.stream.device, len(stream_names(job.recipe, job.preset))
    tokens = job.windows.numel()
    peak = preflight.disk_needed(Output(job.model, job.plan()), device, job.measured_windows.numel(), streams * tokens)
    preflight.require_disk(job.folder, peak + job.side_files.total_bytes - work.used_bytes(), "This run")
    if streams:
        preflight.require_memory(job.model.architecture, device, tokens, job.recipe.engine is Engine.AUTO_ROUND)


def _stage_what_passes_through(job: Job, work: WorkFolder) -> None:
    """First, so that a fault in these files shows before the long work."""
    output = Output(job.model, job.plan())
    job.side_files.copy_to(work.staged)
    if not (work.staged / output.shard_of(None)).exists():
        for role in job.model.inventory.weights:
            if role.kind is Kind.INDEXER:  # short windows never run it, so measuring would not find a NaN there
                job.model.weight(role)
        output.write_shard(work.staged, None, {})


def _measure(job: Job, work: WorkFolder, progress: Progress) -> dict[int, LayerCosts] | None:
    windows, settings = job.measured_windows, job.settings
    if not len(windows):
        return None
    costs = measure(job.stream, windows, settings["group_size"], job.recipe.seed, work, progress)
    made_from = {key: settings[key] for key in ("source", "calibration", "group_size", "seed")}
    Measurement(made_from | {"tokens": windows.numel()}, costs).save(work.staged / MEASUREMENT_FILE)
    return costs


def _manifest(
    job: Job,
    output: Output,
    reports: list[dict[str, Any]],
    costs: dict[int, LayerCosts] | None,
    files: list[str],
) -> Manifest:
    layers = {}
    for index, widths in output.plan.layers.items():
        measured = {"tokens": costs[index].tokens} if costs else {}
        reported = {key: values for key, values in reports[index].items() if values}
        layers[str(index)] = {
            "gate_up_bits": list(widths.gate_up),
            "down_bits": list(widths.down),
            **measured,
            **reported,
        }
    left_out = dict(job.side_files.left_out)
    if scales := job.model.inventory.activation_scales:
        left_out[f"{scales[0]} and all like it, {len(scales)} tensors"] = "activations are not quantized"
    data = job.calibration
    return Manifest(
        source={
            "name": job.source.name,
            "revision": job.source.revision,
            "family": job.model.family.title,
            "total_bytes": job.model.checkpoint.total_bytes,
        },
        settings=job.settings,
        calibration=data
        and {
            "digest": data.digest,
            "sources": list(data.sources),
            "samples": len(data.windows),
            "seq_len": data.windows.shape[1],
            "counts": data.counts,
        },
        versions=_versions(),
        expert_bits=output.plan.expert_bits,
        stored_bits=output.stored_bits,
        total_bytes=output.total_bytes,
        layers=layers,
        left_out=left_out,
        files=files,
    )


def _versions() -> dict[str, str]:
    versions = {"m3q": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "transformers", "auto-round"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return versions
