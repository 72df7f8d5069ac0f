"""A rehearsal, from the top. It leaves nothing behind."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from m3q.checkpoint.spool import spooled
from m3q.checkpoint.work import WorkFolder, output_folder
from m3q.configs.conversion import Conversion, Target
from m3q.configs.progress import Progress
from m3q.configs.recipe import Recipe
from m3q.convert.checks.findings import Findings
from m3q.convert.checks.tokenizer import check_tokenizer
from m3q.convert.run import convert
from m3q.convert.verify import verify
from m3q.errors import CheckError, InputError
from m3q.models.model import Model
from m3q.quantize.job import Job, prepare
from m3q.quantize.preflight import require_feasible
from m3q.quantize.run import quantize
from m3q.rehearsal.excerpt import write_excerpt
from m3q.rehearsal.stopwatch import Stopwatch
from m3q.sizing.build import Build

_MOE_LAYERS = 2
_SCRATCH = "rehearsal"
_SPOOL_BYTES = 16 * 10**9  # a rehearsal never downloads the whole source


@torch.no_grad()
def rehearse(
    name: str, recipe: Recipe, folder: Path | None, *, overwrite: bool = False, progress: Progress
) -> dict[str, Any]:
    """docs/scale.md describes each field."""
    with WorkFolder.locked(output_folder(name, folder, recipe.label)) as work:
        whole_rehearsal = Stopwatch(progress)
        work.discard(_SCRATCH)
        job = prepare(work.locate(name).with_adapter(recipe.lora), recipe, work, progress)
        work.check_resume(job.identity, overwrite, progress)
        require_feasible(job, work, progress)
        try:
            found = _rehearse(job, work.folder / _SCRATCH, progress)
        finally:
            work.discard(_SCRATCH)
    return {"source": job.tuning.source.name, **found, "seconds": whole_rehearsal.seconds}


def _rehearse(job: Job, scratch: Path, progress: Progress) -> dict[str, Any]:
    source, architecture = job.tuning.source, job.tuning.architecture
    layers = architecture.moe_layers[:_MOE_LAYERS][-1] + 1
    check_tokenizer(source.folder, architecture.vocab_size, inherited := Findings())
    if inherited.problems:
        raise InputError(f"The result would fail `m3q verify`. {inherited.problems[0]}")
    progress.say(f"Rehearsing on {layers} of {architecture.layers} layers.")
    with spooled(source, job.recipe.max_disk or _SPOOL_BYTES) as checkpoint:
        model, reading = Model.of(checkpoint, source.adapter), Stopwatch(progress)
        read_rate = (
            write_excerpt(model, job.side_files.current(), layers, scratch / "source", progress) / reading.seconds
        )
    whole = Build.planned(job.problem.model, job.problem.plan())

    recipe, quantizing = _recipe_for_excerpt(job, layers, scratch), Stopwatch(progress)
    quantized, _ = quantize(str(scratch / "source"), recipe, scratch / "quantized", progress=quantizing)
    seconds = quantizing.seconds_with(architecture.layers - layers)
    converted, _ = convert(
        str(quantized), Conversion(target=Target.VLLM_NATIVE), scratch / "converted", progress=progress
    )
    findings = verify(str(converted), str(scratch / "source"), progress=progress)
    if findings.problems:
        raise CheckError("\n".join(["The rehearsal's result fails `m3q verify`.", *findings.problems[:10]]))
    return {
        "rehearsed_layers": layers,
        "total_layers": architecture.layers,
        **whole.sizes,
        "estimated_seconds": seconds,
        "estimated_read_seconds": quantizing.passes * checkpoint.total_bytes / read_rate,
        "read_bytes_per_second": read_rate,
        "warnings": findings.warnings,
    }


def _recipe_for_excerpt(job: Job, layers: int, scratch: Path) -> Recipe:
    """The same windows and widths. A size or a set of GPUs would allow the excerpt far more bits."""
    problem, changes = job.problem, dict[str, Any](size=None, gpus=None, context=None, concurrency=1)
    changes |= {
        "bits": problem.bits,
        "dense_bits": problem.dense_bits,
        "group_size": problem.group_size,
        "plan": None,
        "mix": problem.mix,
    }
    if job.settings["plan"]:
        plan = problem.plan()
        widths = {index: found for index, found in plan.layers.items() if index < layers}
        pins = {key: bits for key, bits in plan.dense_pins.items() if key[1] < layers}
        replace(plan, layers=widths, dense_pins=pins).save(scratch / "plan.json")
        changes |= {"bits": None, "plan": scratch / "plan.json"}
    if len(windows := job.tuning.windows):
        (scratch / "windows.jsonl").write_text(
            "".join(json.dumps({"input_ids": ids}) + "\n" for ids in windows.tolist())
        )
        changes |= {"calib": (str(scratch / "windows.jsonl"),), "samples": len(windows), "seq_len": windows.shape[1]}
    return replace(job.recipe, **changes, lora=None, max_disk=None, fresh=True)
