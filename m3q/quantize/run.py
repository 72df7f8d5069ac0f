"""`m3q quantize`, from the top."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from m3q.checkpoint.ownership import output_folder
from m3q.checkpoint.publish import begin, complete, publish, require_undamaged
from m3q.checkpoint.work import WorkFolder
from m3q.configs.manifest import MEASUREMENT_FILE, PLAN_FILE, Manifest
from m3q.configs.measurement import LayerCosts, Measurement
from m3q.configs.plan import PLAN_FORMAT, Plan
from m3q.configs.plan_file import PlanFile
from m3q.configs.progress import Progress
from m3q.configs.recipe import Recipe
from m3q.configs.units import size_text
from m3q.models.planned import extent_of
from m3q.models.roles import Kind
from m3q.models.survey import Survey
from m3q.quantize import follower
from m3q.quantize.job import Job, prepare
from m3q.quantize.output import Output
from m3q.quantize.passes import run_passes
from m3q.quantize.preflight import require_feasible
from m3q.quantize.record import manifest_of, serving_of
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
        if not (manifest := work.check_resume(job.identity, overwrite, progress)):
            require_feasible(job, work, progress)
            if team is ALONE:
                team = stack.enter_context(assembled(recipe.devices, follower.__name__))
            manifest = _make(job, team, work, progress)
        with suppress(RankLost):  # the work is done
            team.told(lambda: None)
    return work.output, manifest


def _make(job: Job, team: Team, work: WorkFolder, progress: Progress) -> Manifest:
    order = team.told(lambda: job.order)
    with order.streamed(team) as stream, job.identity.inputs.hashing_in_background():
        begin(work, job.identity, job.side_files.current(), [PLAN_FILE, MEASUREMENT_FILE])
        job.tuning.remember_windows(work)
        _stage_what_passes_through(Output(stream.model, job.problem.plan()), work)
        if job.measure_cache and job.measure_cache.restore(work):
            progress.say(f"Reusing the measurement in {job.measure_cache.folder}.")
        settle = partial(_settled_plan, job, work, progress)
        output, costs, reports = run_passes(order, stream, TeamStore(work, stream.team), settle, progress)

    require_undamaged(job.tuning.source, work.confirm_inputs())
    shards, config, side_files = list(output.shards.values()), output.config(), job.side_files.current()
    files = complete(work, side_files, shards, config, [PLAN_FILE, *([MEASUREMENT_FILE] if costs else [])])
    manifest = manifest_of(job, output, costs, reports, files)
    survey = Survey.of(config, {name: spec for shard in shards for name, spec in shard.specs.items()})
    return publish(work, job.identity, manifest, side_files, serving_of(survey, manifest), progress)


def _stage_what_passes_through(output: Output, work: WorkFolder) -> None:
    """First, so that a fault in these files shows before the long work."""
    if not work.has_shard(output.shards[None]):
        output.model.expect([None], experts=())
        for role in output.model.inventory.weights:
            if role.kind is Kind.INDEXER:  # short windows never run it, so measuring would not find a NaN there
                output.model.weight(role)
        work.stage_shard(output.shards[None], {})


def _settled_plan(job: Job, work: WorkFolder, progress: Progress, costs: dict[int, LayerCosts] | None) -> Plan:
    """Solved once for each run: a newer solver must not change the widths under the layers already written."""
    if costs:  # the source has been read twice by now
        require_undamaged(job.tuning.source, work.confirm_inputs())
    if not work.has_staged(PLAN_FILE):
        work.stage(PLAN_FILE, PLAN_FORMAT.encode(job.problem.plan(costs).to_json()), resumable=True)
    file = PlanFile.load(work.staged / PLAN_FILE, extent_of(job.tuning.architecture))
    plan = replace(job.problem, file=file).plan()
    build = Build.planned(job.problem.model, plan)
    if costs:
        work.stage(MEASUREMENT_FILE, Measurement(job.measured_from, costs).encode())
    if job.measure_cache:
        job.measure_cache.keep(work, job.tuning.needs.disk(build.total_bytes, 0))
    bits = f"{plan.expert_bits:.3f} bits, {build.stored_bits:.3f} as stored"
    progress.say(f"Plan: experts at {bits}; {size_text(build.total_bytes)} in all.")
    return plan
