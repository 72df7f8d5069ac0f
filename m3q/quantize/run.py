"""`m3q quantize`, from the top."""

from pathlib import Path

import torch

from m3q.checkpoint.reader import CONFIG_FILE
from m3q.checkpoint.side_files import SideFiles
from m3q.checkpoint.work import WorkFolder
from m3q.checkpoint.writer import write_index
from m3q.configs.manifest import MANIFEST_FILE, MEASUREMENT_FILE, PLAN_FILE, Manifest
from m3q.configs.measurement import LayerCosts, Measurement
from m3q.configs.paths import user_path
from m3q.configs.plan import Plan
from m3q.configs.recipe import Recipe
from m3q.configs.stored import write_json
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.models.model import Model
from m3q.models.roles import Kind
from m3q.models.stream import StreamedModel
from m3q.quantize import preflight
from m3q.quantize.job import Job, prepare
from m3q.quantize.layers import quantize_layers
from m3q.quantize.measure import measure
from m3q.quantize.output import Output
from m3q.quantize.progress import Progress
from m3q.quantize.record import manifest_of


@torch.no_grad()
def quantize(
    source: str, recipe: Recipe, folder: Path | None, *, overwrite: bool = False, progress: Progress
) -> tuple[Path, Manifest]:
    with WorkFolder.locked(_output_folder(source, recipe, folder)) as work:
        job = prepare(source, recipe, work, progress)
        if finished := work.finished_result(job.settings, overwrite):
            progress.say(f"{work.output} already holds this result. --overwrite makes it again.")
            return work.output, finished
        if difference := work.obstacle(job.settings, overwrite):
            progress.say(f"Discarding the unfinished run in {work.output}, as --overwrite allows: {difference}.")
        preflight.require_feasible(job, work)

        job.source.download()
        model = Model.open(job.source.folder)
        preflight.require_unpacked(model)
        stream = StreamedModel(model, job.windows.shape[1], job.device)
        side_files = SideFiles.of(model.checkpoint, reserved=(MANIFEST_FILE, PLAN_FILE, MEASUREMENT_FILE))
        work.begin(job.settings)
        job.remember_fetched(source, work)
        _stage_what_passes_through(Output(model, job.plan()), side_files, work)

        costs = _measure(job, stream, work, progress)
        output = Output(model, _settled_plan(job, costs, work))
        progress.say(f"Plan: experts at {output.plan.expert_bits:.3f} bits, {size_text(output.total_bytes)} in all.")
        reports = quantize_layers(job, stream, output, work, progress)

        write_index(work.staged, output.shards)
        output.plan.save(work.staged / PLAN_FILE)
        write_json(work.staged / CONFIG_FILE, output.config())
        manifest = manifest_of(job, output, costs, reports, side_files.left_out, work.staged_files())
        manifest.save(work.staged / MANIFEST_FILE)
        work.publish()
    return work.output, manifest


def _output_folder(source: str, recipe: Recipe, given: Path | None) -> Path:
    place = user_path(source).resolve()
    size = "planned" if recipe.bits is None else f"{recipe.bits:g}bit"
    folder = user_path(given) if given else Path(f"{place.name}-{size}")
    if place.is_dir() and folder.resolve().is_relative_to(place):
        raise InputError(f"{folder} is the source, or inside it, and m3q never writes there. Choose another -o.")
    return folder


def _stage_what_passes_through(output: Output, side_files: SideFiles, work: WorkFolder) -> None:
    """First, so that a fault in these files shows before the long work."""
    side_files.copy_to(work.staged)
    if not output.has_shard(work.staged, None):
        for role in output.model.inventory.weights:
            if role.kind is Kind.INDEXER:  # short windows never run it, so measuring would not find a NaN there
                output.model.weight(role)
        output.write_shard(work.staged, None, {})


def _measure(job: Job, stream: StreamedModel, work: WorkFolder, progress: Progress) -> dict[int, LayerCosts] | None:
    windows, settings = job.measured_windows, job.settings
    if not len(windows):
        return None
    costs = measure(stream, windows, settings["group_size"], job.recipe.seed, work, progress)
    made_from = {key: settings[key] for key in ("source", "calibration", "group_size", "seed")}
    Measurement(made_from | {"tokens": windows.numel()}, costs).save(work.staged / MEASUREMENT_FILE)
    return costs


def _settled_plan(job: Job, costs: dict[int, LayerCosts] | None, work: WorkFolder) -> Plan:
    """Solved once for each run: a newer solver must not change the widths under the layers already written."""
    if not work.has(PLAN_FILE):
        job.plan(costs).save(work.folder / PLAN_FILE)
    return Plan.load(work.folder / PLAN_FILE, job.architecture.moe_layers, job.architecture.experts)
