"""`m3q quantize`: the target that spends a budget on bit widths, under the source's own names."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from m3q.checkpoint.card import Serving
from m3q.checkpoint.ownership import output_folder
from m3q.checkpoint.reader import read_config
from m3q.checkpoint.source import Source
from m3q.checkpoint.work import WorkFolder
from m3q.checkpoint.writer import Entry
from m3q.configs.manifest import MEASUREMENT_FILE, PLAN_FILE, Manifest
from m3q.configs.plan import AUTO, BIT_WIDTHS, DEFAULT_FORMAT, PLAN_FORMAT, Plan, by_role, format_entry
from m3q.configs.progress import Progress
from m3q.configs.quantization import AUTO_ROUND, MIXED, transformers_reads, with_quantization
from m3q.configs.recipe import Effort, Recipe
from m3q.configs.stored import digest
from m3q.configs.units import size_text
from m3q.data import CalibrationSet
from m3q.errors import InputError
from m3q.formats.table import PLAIN, format_named
from m3q.models.dialects.auto_round import auto_round_config
from m3q.models.index import ModelIndex
from m3q.models.model import Model
from m3q.models.roles import TABLE_KINDS, Kind, Role
from m3q.models.serve_options import serve_flags
from m3q.models.served import naming_faults
from m3q.models.sizes import Blueprint, dense_key, planned_scheme
from m3q.quantize import pipeline
from m3q.quantize.budget import Problem
from m3q.quantize.cache_scales import with_cache_scales
from m3q.quantize.job import Job
from m3q.quantize.output import Matrix, Output, OutputLayout, Report, shards_by_layer
from m3q.quantize.pipeline import Costs
from m3q.quantize.shortfall import shortfall


@torch.no_grad()
def quantize(
    name: str, recipe: Recipe, folder: Path | None, *, overwrite: bool = False, progress: Progress
) -> tuple[Path, Manifest]:
    """Quantize a source into a folder. With several ranks, this runs on rank 0."""
    with pipeline.leading() as ranks, WorkFolder.locked(output_folder(name, folder, recipe.label)) as work:
        target = BudgetTarget.prepare(work.locate(name).with_adapter(recipe.lora), recipe, work, progress)
        return work.output, pipeline.run(target.job, target, target.output, ranks, overwrite, progress)


@dataclass(frozen=True)
class BudgetTarget:
    recipe: Recipe
    problem: Problem
    job: Job
    output: Output
    progress: Progress
    own_files = (PLAN_FILE, MEASUREMENT_FILE)

    @classmethod
    def prepare(
        cls, source: Source, recipe: Recipe, work: WorkFolder, progress: Progress, drawn: CalibrationSet | None = None
    ) -> "BudgetTarget":
        """Check the budget and the headers before the calibration data, which may take minutes to fetch."""
        problem = (_problem if work.began_in_version_1() else fitting_problem)(source, recipe)  # see `_as_begun`
        index = _sound_index(source, progress)
        output = Output.of(work, source, index, holder=source)
        problem = _fitting(_as_begun(replace(problem, model=Blueprint.indexed(index)), output))
        for note in problem.notes:
            if note != problem.dense_note:  # that waits for the measuring pass
                progress.say(note)
        scheme = format_named(problem.format).scheme(group_size=problem.group_size)
        has_whole_groups = not index.architecture.hidden_size % problem.group_size
        output = output.with_settings(_settings(problem), problem.serving)
        job = Job.prepare(
            output,
            recipe,
            progress,
            drawn,
            engine=recipe.engine,
            costed_scheme=scheme,
            dense_group_size=problem.group_size if has_whole_groups else None,
            chooses_widths=not problem.is_settled or problem.has_auto_dense_bits,
            packs_tables=problem.packs_tables,
        )
        return cls(recipe, problem, job, output.with_settings(job.settings, problem.serving), progress)

    @property
    def total_bytes(self) -> int:
        return self.problem.at(self.problem.bits).total_bytes

    def provisional_layout(self, model: Model) -> OutputLayout:
        return _layout_of(model, self.problem.plan(), self.job.effort)

    def layout(self, model: Model, costs: Costs) -> OutputLayout:
        """The widths are solved once: a newer solver must not change them under the layers already written."""
        work = self.output.work
        if not work.has_staged(PLAN_FILE):
            problem = replace(self.problem, measurement=costs)
            work.stage(PLAN_FILE, PLAN_FORMAT.encode(problem.plan().to_json()), resumable=True)
            if problem.dense_note:
                self.progress.say(problem.dense_note)
        layout = _layout_of(model, self._staged_plan(), self.job.effort)
        layout = with_cache_scales(layout, self.job.cache_layers, model.module_name)
        bits = f"{layout.index.expert_bits:.3f} bits, {layout.index.stored_bits:.3f} as stored"
        self.progress.say(f"Plan: experts at {bits}; {size_text(layout.index.total_bytes)} in all.")
        return layout

    def publish(self, layout: OutputLayout, costs: Costs, reports: list[Report]) -> Manifest:
        job, settings = self.job, self.output.identity.settings
        plan = replace(self._staged_plan(), serving=self.problem.serving)
        own_files = {PLAN_FILE: PLAN_FORMAT.encode(plan.to_json())}
        if costs:
            made_from = {key: settings[key] for key in ("source", "calibration", "group_size", "seed")}
            made_from |= {"tokens": job.measured_windows.numel(), **format_entry(plan.format)}
            measurement = replace(costs, made_from=made_from, bit_widths=self.problem.bit_widths)
            own_files[MEASUREMENT_FILE] = measurement.encode()
            # The tuner's count of tokens replaces this one, if it made one.
            counts = {index: {"tokens": found.tokens} for index, found in costs.layers.items()}
            reports = [counts.get(n, {}) | each for n, each in enumerate(reports)]
        manifest = self.output.complete(layout, own_files, reports)
        manifest = replace(manifest, calibration=job.calibration.describe() if job.calibration else None)

        # The output has the source's names and config, which are not always those that vLLM reads.
        index = layout.index
        is_official = index.family.serving.official_config(index.config) == index.config
        needs_converting = not is_official or bool(naming_faults(index.family, index.inventory))
        flags = serve_flags(index, manifest.serving)
        serving = Serving(layout.description, flags, True, bool(index.vision_tensors), needs_converting)
        return self.output.publish(manifest, serving, self.progress)

    def _staged_plan(self) -> Plan:
        return Plan.load(self.output.work.staged / PLAN_FILE)


def _settings(problem: Problem) -> dict[str, Any]:
    """What decides the output's tensors, of all that the problem knows."""
    pins = sorted(problem.file.pinned.items()), by_role(problem.fixed_pins)
    is_auto = problem.has_auto_dense_bits
    return {
        **format_entry(problem.format),
        **problem.limits,
        **((problem.serving or {}) if is_auto and problem.gpus else {}),
        "dense_bits": AUTO if is_auto else problem.dense_bits,
        "group_size": problem.group_size,
        "mix": problem.mix.value,
        "plan": digest(pins) if any(pins) else None,
    }


def _as_begun(problem: Problem, output: Output) -> Problem:
    """If 0.1.0 began this run, keep what its flags meant then: dense matrices at 8 bits, and its count for the GPUs."""
    if not output.work.began_in_version_1():
        return problem
    earlier, bits = replace(problem, defaults_to_auto=False), output.work.earlier_settings().get("bits")
    if earlier.gpus and not earlier.budget.utilization and not earlier.fits(earlier.at(bits or earlier.bits)):
        earlier = replace(earlier, budget=replace(earlier.budget, utilization=0.95))  # too much for a small card
    if earlier.gpus and not earlier.budget.bits and bits and earlier.fits(earlier.at(bits)):
        earlier = replace(earlier, budget=replace(earlier.budget, bits=bits))
    return earlier if output.work.agrees_with(output.with_settings(_settings(earlier), None).identity) else problem


def fitting_problem(source: Source, recipe: Recipe) -> Problem:
    """Refuse a budget that the config alone shows to be impossible."""
    return _fitting(_problem(source, recipe))


def _problem(source: Source, recipe: Recipe) -> Problem:
    return Problem.of(read_config(source.folder), recipe).with_draft(source.folder)


def _fitting(problem: Problem) -> Problem:
    if not problem.fits(problem.at(problem.bits)):
        raise InputError(shortfall(problem))
    return problem


def _sound_index(source: Source, progress: Progress) -> ModelIndex:
    index = ModelIndex.open(source)
    for weight in index.inventory.require_sound().weights.values():
        if not weight.format.is_source:
            raise InputError(
                f"{weight.module} is already packed ({weight.scheme}), and rounding twice adds the errors up. "
                "Quantize the original checkpoint."
            )
    if (manifest := Manifest.of(source.folder)) and (bits := manifest.rounded_bits):
        progress.say(f"warning: {source.name} was rounded to {bits:.3g} bits before, and the errors add up.")
    return index


def _spare_head(model: Model) -> dict[str, str]:
    """A stored copy of a tied head, as `left_out` lists it. Beside a packed embedding it would be another matrix."""
    head = model.inventory.weights.get(Role(Kind.HEAD)) if model.architecture.tied_head else None
    if not head or not torch.equal(model.weight(Role(Kind.HEAD)), model.weight(Role(Kind.EMBEDDING))):
        return {}
    return {head.plain_name: "a copy of the embedding, which is also this model's head"}


def _layout_of(model: Model, plan: Plan, effort: Effort) -> OutputLayout:
    """Experts are stored singly, with gate and up apart. The others go by the source's modules, which may fuse them."""
    weights, config = model.inventory.weights, model.checkpoint.config
    roles = [role for role in model.architecture.shapes() if role.kind is Kind.EXPERT]
    schemes = {role: planned_scheme(plan, role) for role in roles + list(filter(dense_key, weights))}
    quantized = {
        role: Matrix(model.module_name(role), replace(scheme, format=scheme.format.at_effort(effort)))
        for role, scheme in schemes.items()
        if scheme != PLAIN
    }

    spare = _spare_head(model) if Role(Kind.EMBEDDING) in quantized else {}

    def entries() -> Iterator[tuple[int | None, str, Entry]]:
        """Yield each tensor's layer, name and entry. One that is not packed keeps its values."""
        for name in model.inventory.passthrough:
            yield None, name, Entry(model.checkpoint.tensors[name].spec, partial(model.passthrough_tensor, name))
        for role, stored in weights.items():
            if role.kind is not Kind.EXPERT and role not in quantized and stored.plain_name not in spare:
                yield role.layer, stored.plain_name, model.unquantized(role)
        for role, (module, scheme) in quantized.items():
            for suffix, spec in scheme.layout(model.shape(role)).items():
                yield role.layer, f"{module}.{suffix}", Entry(spec)

    linears = (role for role in weights if role.layer is not None and role.kind is not Kind.EXPERT)
    declared = {weights[role].module: PLAIN for role in linears if len(weights[role].shape) == 2}
    layers_prefix = model.module_name(Role(Kind.NORM, "input", 0)).partition(".0.")[0]
    # AutoRound's own name is kept only where a stock loader gains by it.
    is_standard = plan.format == DEFAULT_FORMAT
    is_usual = all(it.scheme.bits in BIT_WIDTHS and role.kind not in TABLE_KINDS for role, it in quantized.items())
    is_read = is_standard and is_usual and transformers_reads(config.get("model_type"), {"quant_method": AUTO_ROUND})
    section = auto_round_config(AUTO_ROUND if is_read else MIXED, declared | dict(quantized.values()), layers_prefix)
    kind = "integers in AutoRound's packing" if is_standard else format_named(plan.format).name
    return OutputLayout(
        shards_by_layer(entries(), model.architecture.layers),
        with_quantization(config, section),
        model.inventory.left_out(model.inventory.activation_scales) | spare,
        f"{kind}, with a bit width for each expert",
        quantized=quantized,
    )
