"""`--rehearse`: quantize, convert and verify a model's first layers, forecast the whole run, and keep nothing."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from m3q.checkpoint.ownership import output_folder
from m3q.checkpoint.range_cache import open_within
from m3q.checkpoint.reader import CONFIG_FILE
from m3q.checkpoint.side_files import SideFiles
from m3q.checkpoint.work import WorkFolder
from m3q.checkpoint.writer import Entry, require_disk, write_index
from m3q.configs.plan import AUTO
from m3q.configs.progress import Progress
from m3q.configs.recipe import Conversion, Recipe, Target
from m3q.configs.stored import write_json
from m3q.convert.run import convert
from m3q.convert.verify.findings import Findings
from m3q.convert.verify.run import verify
from m3q.convert.verify.tokenizer import check_tokenizer
from m3q.errors import CheckError, InputError
from m3q.models.model import Model
from m3q.models.sizes import Build
from m3q.quantize.output import shards_by_layer
from m3q.quantize.resources import require_room
from m3q.quantize.run import BudgetTarget, quantize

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
        target = BudgetTarget.prepare(work.locate(name).with_adapter(recipe.lora), recipe, work, progress)
        work.check_resume(target.output.identity, overwrite, progress)
        require_room(target.job, target.total_bytes, target.output, progress)
        try:
            found = _rehearse(target, work.folder / _SCRATCH, progress)
        finally:
            work.discard(_SCRATCH)
    return {"source": target.job.source.name, **found, "seconds": whole_rehearsal.seconds}


def _rehearse(target: BudgetTarget, scratch: Path, progress: Progress) -> dict[str, Any]:
    source, architecture = target.job.source, target.job.architecture
    layers = architecture.moe_layers[:_MOE_LAYERS][-1] + 1
    check_tokenizer(source.folder, architecture.vocab_size, inherited := Findings())
    if inherited.problems:
        raise InputError(f"The result would fail `m3q verify`. {inherited.problems[0]}")
    progress.say(f"Rehearsing on {layers} of {architecture.layers} layers.")
    with open_within(source, target.recipe.max_disk or _SPOOL_BYTES) as checkpoint:
        model, reading = Model.of(checkpoint, source.adapter), Stopwatch(progress)
        read_rate = (
            write_excerpt(model, target.output.side_files.current(), layers, scratch / "source", progress)
            / reading.seconds
        )
    whole = Build.planned(target.problem.model, target.problem.plan())

    recipe, quantizing = _recipe_for_excerpt(target, layers, scratch), Stopwatch(progress)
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
        "dense_widths_assumed": target.problem.has_auto_dense_bits,
        "estimated_seconds": seconds,
        "estimated_read_seconds": quantizing.passes * checkpoint.total_bytes / read_rate,
        "read_bytes_per_second": read_rate,
        "warnings": findings.warnings,
    }


def _recipe_for_excerpt(target: BudgetTarget, layers: int, scratch: Path) -> Recipe:
    """The same windows and widths. A size or a set of GPUs would allow the excerpt far more bits."""
    problem, changes = target.problem, dict[str, Any](size=None, gpus=None, context=None, concurrency=1, draft=False)
    changes |= {
        "bits": problem.bits,
        "format": problem.format,
        "dense_bits": AUTO if problem.has_auto_dense_bits else problem.dense_bits,
        "group_size": problem.group_size,
        "plan": None,
        "mix": problem.mix,
    }
    if target.output.identity.settings["plan"]:
        plan = problem.plan()
        widths = {index: found for index, found in plan.layers.items() if index < layers}
        pins = {key: bits for key, bits in plan.dense_pins.items() if (key[1] or 0) < layers}
        replace(plan, layers=widths, dense_pins=pins).save(scratch / "plan.json")
        changes |= {"bits": None, "dense_bits": None, "plan": scratch / "plan.json"}
    if len(windows := target.job.windows):
        (scratch / "windows.jsonl").write_text(
            "".join(json.dumps({"input_ids": ids}) + "\n" for ids in windows.tolist())
        )
        changes |= {"calib": (str(scratch / "windows.jsonl"),), "samples": len(windows), "seq_len": windows.shape[1]}
    return replace(target.recipe, **changes, lora=None, max_disk=None, fresh=True)


def write_excerpt(model: Model, side_files: SideFiles, layers: int, folder: Path, progress: Progress) -> int:
    """Tensors keep their names and formats, unless an adapter changes them. Returns their size."""
    entries: dict[int | None, dict[str, Entry]] = defaultdict(dict)
    entries[None] = {name: model.passthrough_entry(name) for name in model.inventory.passthrough}
    for role, stored in model.inventory.weights.items():
        if model.adapter and model.adapter.changes(role):
            entries[role.layer][stored.plain_name] = model.unquantized(role)
        else:
            entries[role.layer] |= {
                name: Entry.copy_of(model.checkpoint.tensors[name]) for name in stored.tensors.values()
            }
    kept = ((layer, *item) for layer in (None, *range(layers)) for item in entries[layer].items())
    shards = list(zip((None, *range(layers)), shards_by_layer(kept, layers), strict=True))
    size = sum(shard.nbytes for _, shard in shards)
    folder.mkdir(parents=True)
    require_disk([(folder, size)])
    for name, content in side_files.contents().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
    for place in progress.track("Reading the first layers", range(len(shards)), len(shards)):
        model.expect([layer for layer, _ in shards[place : place + 2]], range(model.architecture.experts))
        shards[place][1].write(folder, {})
    write_index(folder, [shard.name for _, shard in shards])
    write_json(folder / CONFIG_FILE, _shortened(model.checkpoint.config, model.architecture.layers, layers))
    return size


def _shortened(config: Mapping[str, Any], whole: int, layers: int) -> dict[str, Any]:
    """Cut a config down to its first layers, with every list that has an entry for each."""
    found = dict(config)
    for key, value in config.items():
        if key in ("text_config", "sparse_attention_config") and isinstance(value, Mapping):
            found[key] = _shortened(value, whole, layers)
        elif isinstance(value, list) and len(value) == whole and not key.endswith("token_id"):
            found[key] = value[:layers]
    return found | ({"num_hidden_layers": layers} if "num_hidden_layers" in config else {})


class Stopwatch:
    def __init__(self, progress: Progress) -> None:
        self._progress, self._started = progress, time.monotonic()
        self._last_steps: dict[str, float] = {}
        self.say = progress.say

    def track(self, title: str, steps: Sequence[int], total: int) -> Iterator[int]:
        for step in self._progress.track(title, steps, total):
            started = time.monotonic()
            yield step
            self._last_steps[title] = time.monotonic() - started

    @property
    def passes(self) -> int:
        return len(self._last_steps)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def seconds_with(self, more_layers: int) -> float:
        """Extrapolate the time to more layers.

        Each pass ends on a layer with experts, by when the kernels are compiled.
        """
        return self.seconds + more_layers * sum(self._last_steps.values())
