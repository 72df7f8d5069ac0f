"""`m3q quantize`, from the top."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from m3q.checkpoint.reader import CONFIG_FILE
from m3q.checkpoint.side_files import SideFiles
from m3q.checkpoint.source import Source
from m3q.checkpoint.work import WorkFolder, output_folder
from m3q.checkpoint.writer import write_index
from m3q.configs.manifest import MANIFEST_FILE, MEASUREMENT_FILE, PLAN_FILE, Manifest
from m3q.configs.measurement import LayerCosts, Measurement
from m3q.configs.plan import Plan
from m3q.configs.plan_file import PlanFile
from m3q.configs.progress import Progress
from m3q.configs.recipe import Recipe
from m3q.configs.stored import replacing, write_json
from m3q.configs.units import size_text
from m3q.models.planned import extent_of
from m3q.models.roles import Kind
from m3q.models.tokenizer import adapter_overrides
from m3q.quantize import follower
from m3q.quantize.job import Job, prepare
from m3q.quantize.output import Output
from m3q.quantize.passes import run_passes
from m3q.quantize.preflight import require_feasible
from m3q.quantize.record import manifest_of
from m3q.ranks.joining import assembled
from m3q.ranks.team import ALONE, RankLost, Team
from m3q.sizing.build import Build
from m3q.tuning.team_store import TeamStore


@torch.no_grad()
def quantize(
    source_name: str, recipe: Recipe, folder: Path | None, *, overwrite: bool = False, progress: Progress
) -> tuple[Path, Manifest]:
    """On the leader, if there are several ranks."""
    with ExitStack() as stack:
        # torchrun's ranks are waiting already. Others are started only once there is work for them.
        team = stack.enter_context(assembled((), follower.__name__))
        work = stack.enter_context(WorkFolder.locked(output_folder(source_name, folder, recipe.label)))
        job = prepare(work.locate(source_name).with_adapter(recipe.lora), recipe, work, progress)
        if not (manifest := work.admit(job.settings, overwrite, progress)):
            require_feasible(job, work, progress)
            if team is ALONE:
                team = stack.enter_context(assembled(recipe.devices, follower.__name__))
            manifest = _make(job, team, work, progress)
        with suppress(RankLost):  # the work is done
            team.told(lambda: None)
    return work.output, manifest


def _make(job: Job, team: Team, work: WorkFolder, progress: Progress) -> Manifest:
    order = team.told(lambda: job.order)
    with order.streamed(team) as stream:
        side_files = SideFiles.of(stream.model.checkpoint, reserved=(MANIFEST_FILE, PLAN_FILE, MEASUREMENT_FILE))
        work.begin(job.settings)
        job.tuning.remember_windows(work)
        left_out = side_files.left_out | _stage_adapters_template(job.tuning.source, work, progress)
        _stage_what_passes_through(Output(stream.model, job.problem.plan()), side_files, work)
        if job.measure_cache and job.measure_cache.restore(work):
            progress.say(f"Reusing the measurement in {job.measure_cache.folder}.")
        settle = partial(_settled_plan, job, work, progress)
        output, costs, reports = run_passes(order, stream, TeamStore(work, stream.team), settle, progress)

    write_index(work.staged, [shard.name for shard in output.shards.values()])
    output.plan.save(work.staged / PLAN_FILE)
    write_json(work.staged / CONFIG_FILE, output.config())
    manifest = manifest_of(job, output, costs, reports, left_out, work.staged_files())
    manifest.save(work.staged / MANIFEST_FILE)
    work.publish()
    return manifest


def _stage_adapters_template(source: Source, work: WorkFolder, progress: Progress) -> dict[str, str]:
    """A tuned model needs the template that it was trained with. Returns what that leaves out, with the reason."""
    overrides = adapter_overrides(source)
    if overrides:
        progress.say("The adapter has a chat template of its own, which the output gets.")
    for name, content in overrides.items():
        with replacing(work.staged / name) as file:
            file.write(content or b"")
    return dict.fromkeys(overrides, "the adapter's own took its place")


def _stage_what_passes_through(output: Output, side_files: SideFiles, work: WorkFolder) -> None:
    """First, so that a fault in these files shows before the long work."""
    side_files.copy_to(work.staged)
    if not output.shards[None].is_in(work.staged):
        output.model.expect([None], experts=())
        for role in output.model.inventory.weights:
            if role.kind is Kind.INDEXER:  # short windows never run it, so measuring would not find a NaN there
                output.model.weight(role)
        output.shards[None].write(work.staged, {})


def _settled_plan(job: Job, work: WorkFolder, progress: Progress, costs: dict[int, LayerCosts] | None) -> Plan:
    """Solved once for each run: a newer solver must not change the widths under the layers already written."""
    if not work.has(PLAN_FILE):
        job.problem.plan(costs).save(work.folder / PLAN_FILE)
    file = PlanFile.load(work.folder / PLAN_FILE, extent_of(job.tuning.architecture))
    plan = replace(job.problem, file=file).plan()
    build = Build.planned(job.problem.model, plan)
    if costs:
        Measurement(job.measured_from, costs).save(work.staged / MEASUREMENT_FILE)
    if job.measure_cache:
        job.measure_cache.keep(work, job.tuning.needs.disk(build.total_bytes, 0))
    bits = f"{plan.expert_bits:.3f} bits, {build.stored_bits:.3f} as stored"
    progress.say(f"Plan: experts at {bits}; {size_text(build.total_bytes)} in all.")
    return plan
