"""`m3q quantize`, from the top."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from m3q.checkpoint.reader import CONFIG_FILE
from m3q.checkpoint.side_files import SideFiles
from m3q.checkpoint.work import WorkFolder, output_folder
from m3q.checkpoint.writer import write_index
from m3q.configs.manifest import MANIFEST_FILE, MEASUREMENT_FILE, PLAN_FILE, Manifest
from m3q.configs.measurement import LayerCosts, Measurement
from m3q.configs.plan import Plan
from m3q.configs.plan_file import PlanFile
from m3q.configs.progress import Progress
from m3q.configs.recipe import Recipe
from m3q.configs.stored import write_json
from m3q.configs.units import size_text
from m3q.models.layer import Layer
from m3q.models.model import Model
from m3q.models.planned import extent_of, planned_scheme
from m3q.models.roles import Kind
from m3q.models.stream import StreamedModel
from m3q.quantize import preflight
from m3q.quantize.job import Job, prepare
from m3q.quantize.output import Output
from m3q.quantize.record import manifest_of
from m3q.tuning.measure import measure
from m3q.tuning.passes import Report, Tensors, run_engine, run_layers
from m3q.tuning.task import LayerTask


@torch.no_grad()
def quantize(
    source_name: str, recipe: Recipe, folder: Path | None, *, overwrite: bool = False, progress: Progress
) -> tuple[Path, Manifest]:
    label = "planned" if recipe.bits is None else f"{recipe.bits:g}bit"
    with WorkFolder.locked(output_folder(source_name, folder, label)) as work:
        source = work.locate(source_name)
        job = prepare(source, recipe, work, progress)
        if finished := work.admit(job.settings, overwrite, progress):
            return work.output, finished
        preflight.require_feasible(job, work)

        source.download()
        model = Model.open(source.folder)
        preflight.require_unpacked(model)
        stream = StreamedModel(model, job.tuning.windows.shape[1], job.tuning.device)
        side_files = SideFiles.of(model.checkpoint, reserved=(MANIFEST_FILE, PLAN_FILE, MEASUREMENT_FILE))
        work.begin(job.settings)
        job.tuning.remember_windows(work)
        _stage_what_passes_through(Output(model, job.problem.plan()), side_files, work)

        costs = _measure(job, stream, work, progress)
        output = Output(model, _settled_plan(job, costs, work))
        progress.say(f"Plan: experts at {output.plan.expert_bits:.3f} bits, {size_text(output.total_bytes)} in all.")
        quantize_layer = partial(_quantize_layer, job, output, work)
        reports = run_layers(job.tuning, stream, output.shards, quantize_layer, work, progress)

        write_index(work.staged, [shard.name for shard in output.shards.values()])
        output.plan.save(work.staged / PLAN_FILE)
        write_json(work.staged / CONFIG_FILE, output.config())
        manifest = manifest_of(job, output, costs, reports, side_files.left_out, work.staged_files())
        manifest.save(work.staged / MANIFEST_FILE)
        work.publish()
    return work.output, manifest


def _stage_what_passes_through(output: Output, side_files: SideFiles, work: WorkFolder) -> None:
    """First, so that a fault in these files shows before the long work."""
    side_files.copy_to(work.staged)
    if not output.shards[None].is_in(work.staged):
        for role in output.model.inventory.weights:
            if role.kind is Kind.INDEXER:  # short windows never run it, so measuring would not find a NaN there
                output.model.weight(role)
        output.shards[None].write(work.staged, {})


def _measure(job: Job, stream: StreamedModel, work: WorkFolder, progress: Progress) -> dict[int, LayerCosts] | None:
    windows, settings = job.measured_windows, job.settings
    if not len(windows):
        return None
    costs = measure(stream, windows, settings["group_size"], job.tuning.recipe.seed, work, progress)
    made_from = {key: settings[key] for key in ("source", "calibration", "group_size", "seed")}
    Measurement(made_from | {"tokens": windows.numel()}, costs).save(work.staged / MEASUREMENT_FILE)
    return costs


def _settled_plan(job: Job, costs: dict[int, LayerCosts] | None, work: WorkFolder) -> Plan:
    """Solved once for each run: a newer solver must not change the widths under the layers already written."""
    if not work.has(PLAN_FILE):
        job.problem.plan(costs).save(work.folder / PLAN_FILE)
    file = PlanFile.load(work.folder / PLAN_FILE, extent_of(job.tuning.architecture))
    return replace(job.problem, file=file).plan()


def _quantize_layer(
    job: Job, output: Output, work: WorkFolder, layer: Layer, hidden: Tensors
) -> tuple[Tensors, Report]:
    packed: Tensors = {}
    task = LayerTask(layer, partial(planned_scheme, output.plan), partial(output.pack, packed), job.tuning.recipe.seed)
    return packed, run_engine(job.tuning, task, hidden, work)
