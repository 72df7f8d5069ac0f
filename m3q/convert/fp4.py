"""`--target nvfp4` and `mxfp4`: the pipeline quantizes the experts, and the rest is kept or rounded to MXFP8."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from m3q.checkpoint.source import Source, source_named_by
from m3q.checkpoint.work import WorkFolder
from m3q.checkpoint.writer import Entry
from m3q.configs.budget import has_fp8_cache
from m3q.configs.manifest import Manifest
from m3q.configs.progress import Progress
from m3q.configs.recipe import Conversion, DenseFormat, Dialect, Effort, RouterDtype
from m3q.convert.naming import Naming
from m3q.convert.repack import recoded
from m3q.convert.result import OWN_FILES, Converted, inherited_faults, require_servable
from m3q.errors import InputError
from m3q.formats.base import Scheme, TensorSpec
from m3q.formats.kv_cache import FP8_CACHE
from m3q.formats.table import PLAIN, format_named
from m3q.models.dialects import compressed_tensors, modelopt
from m3q.models.index import ModelIndex
from m3q.models.model import Model
from m3q.models.roles import MXFP8_KINDS, Kind, Role
from m3q.models.sizes import Blueprint, Build
from m3q.quantize import pipeline
from m3q.quantize.cache_scales import with_cache_scales
from m3q.quantize.job import Job
from m3q.quantize.output import Matrix, Output, OutputLayout, Report
from m3q.quantize.pipeline import Costs

_ERRORS_ADD_UP = (
    "The input is already quantized, and no original was found, so the errors of both roundings add up. "
    "Convert the unquantized model if you can."
)


def convert_to_fp4(name: str, conversion: Conversion, folder: Path, overwrite: bool, progress: Progress) -> Manifest:
    with pipeline.leading() as ranks, WorkFolder.locked(folder) as work:
        target = Fp4Target.prepare(work.locate(name), conversion, work, progress)
        return pipeline.run(target.job, target, target.output, ranks, overwrite, progress)


@dataclass(frozen=True)
class Fp4Target:
    conversion: Conversion
    experts: Scheme
    dense: Scheme
    keeps_codes: bool  # the source's experts are in the target's format already
    job: Job
    output: Output
    given: Manifest | None
    notes: list[str]
    progress: Progress
    own_files = OWN_FILES

    @classmethod
    def prepare(cls, given: Source, conversion: Conversion, work: WorkFolder, progress: Progress) -> "Fp4Target":
        manifest = Manifest.of(given.folder)
        if manifest and manifest.settings.get("text_only"):
            conversion = replace(conversion, text_only=True)  # the original must not bring the tower back
        source = _original_of(given, manifest, work, progress)
        holder = given if given.is_complete() else source  # the user may have mended its template
        if conversion.lora and source.adapter:
            raise InputError(f"{given.name} has an adapter merged in, and m3q merges only one. Drop --lora.")
        if conversion.lora:
            source, holder = (each.with_adapter(conversion.lora) for each in (source, holder))
        index, earlier = ModelIndex.open(source), Manifest.of(source.folder)
        index.inventory.require_sound()
        output = Output.of(work, source, index, holder=holder)

        experts = format_named(conversion.target, conversion.chosen_dialect).scheme()
        dense = PLAIN if conversion.dense_format is DenseFormat.BF16 else format_named(conversion.dense_format).scheme()
        _require_whole_blocks(index, experts, dense)
        keeps_codes = not source.adapter and all(experts.format.holds(experts, each.scheme) for each in index.experts)
        if keeps_codes:
            progress.say(f"The experts are {conversion.target.upper()} already, so their codes are kept as they are.")
        notes = inherited_faults(output, progress)
        if (index.is_coarse or (earlier and earlier.is_rounded)) and not keeps_codes:
            progress.say(f"warning: {_ERRORS_ADD_UP}")
            notes.insert(0, _ERRORS_ADD_UP)
        serving = conversion.serving(manifest.serving if manifest else None)
        output = output.with_settings(conversion.settings, serving)
        job = Job.prepare(
            output,
            replace(conversion, effort=Effort.RTN) if keeps_codes else conversion,
            progress,
            measures_input_scales=conversion.rounds_activations and bool(experts.format.input_scale_suffix),
            rounds_routers=conversion.router_dtype is RouterDtype.BF16,
            calibrates_cache=has_fp8_cache(serving) or not _must_declare_cache(conversion),
        )
        output = output.with_settings(job.settings, serving)
        return cls(conversion, experts, dense, keeps_codes, job, output, manifest, notes, progress)

    @property
    def total_bytes(self) -> int:
        model = Blueprint.indexed(self.output.index)
        return Build.uniform(model, self.experts, dict.fromkeys(MXFP8_KINDS, self.dense)).total_bytes

    def provisional_layout(self, model: Model) -> OutputLayout:
        layout, kept_from = self.layout(model, None), (self.output.index, model) if self.keeps_codes else None
        require_servable(layout, self.conversion.target, self.progress, kept_from)
        return layout

    def layout(self, model: Model, costs: Costs) -> OutputLayout:
        conversion, naming = self.conversion, Naming(model, self.conversion.text_only)
        experts = (role for role in naming.roles if role.kind is Kind.EXPERT)
        layout = OutputLayout(
            naming.shards(naming.roles, partial(self._parts, model)),
            naming.config(),
            naming.left_out(model.inventory.activation_scales),
            f"{conversion.target.upper()}, {'W4A4' if conversion.rounds_activations else 'W4A16'}, in the "
            f"{conversion.chosen_dialect} dialect, which vLLM serves with no plugin",
            self.notes,
            {role: Matrix(naming.family.name_of(role), self.experts) for role in experts},
        )
        is_modelopt = conversion.chosen_dialect is Dialect.MODELOPT
        layout = with_cache_scales(layout, self.job.cache_layers, naming.family.name_of, under_projections=is_modelopt)
        if is_modelopt:
            section = modelopt.write(layout.index)
        else:
            section = compressed_tensors.write(layout.index, rounds_inputs=conversion.rounds_activations)
        if layout.cache_scales and _must_declare_cache(conversion):
            section |= {"kv_cache_scheme": FP8_CACHE}
        return replace(layout, config=naming.config(section))

    def publish(self, layout: OutputLayout, costs: Costs, reports: list[Report]) -> Manifest:
        if self.keeps_codes:  # the engine's rounding served only to carry the activations
            reports = [{key: value for key, value in each.items() if key != "weight_error"} for each in reports]
        calibration = self.job.calibration.describe() if self.job.calibration else None
        return Converted(self.output, self.given, layout, reports, calibration).publish(self.progress)

    def _parts(self, model: Model, role: Role) -> dict[str, Entry]:
        """By suffix. An entry with no content is left to the pipeline."""
        shape, scheme = model.shape(role), self.experts
        if role.kind is Kind.EXPERT:
            parts = {suffix: Entry(spec) for suffix, spec in scheme.layout(shape).items()}
            if self.keeps_codes:
                parts = {suffix: entry for suffix, entry in recoded(model, role, scheme).items() if suffix in parts}
            if self.job.measures_input_scales:
                spec = TensorSpec.of(scheme.format.input_scale(torch.ones(())))
                parts[str(scheme.format.input_scale_suffix)] = Entry(spec)
            return parts
        if self.dense != PLAIN and role.kind in MXFP8_KINDS and len(shape) == 2:
            layout = self.dense.layout(shape)
            return {key: Entry(spec, partial(self._dense_part, model, role, key)) for key, spec in layout.items()}
        if role.kind is Kind.ROUTER and role.part == "weight" and self.job.rounds_routers:
            return {"weight": Entry(TensorSpec("BF16", shape), lambda: model.weight(role).bfloat16())}
        return {"weight": model.unquantized(role)}

    def _dense_part(self, model: Model, role: Role, suffix: str) -> torch.Tensor:
        format = self.dense.format
        return format.encode(format.round_to_nearest(model.weight(role, self.job.device), self.dense))[suffix]


def _must_declare_cache(conversion: Conversion) -> bool:
    """Whether scales for the KV cache can be stored only if the config makes an FP8 cache vLLM's default.

    Otherwise vLLM skips them in ModelOpt's mixed formats. In compressed-tensors it loads them whatever the cache's
    type, and FlashInfer then multiplies a BF16 cache by them.
    """
    return conversion.chosen_dialect is not Dialect.MODELOPT or conversion.dense_format is not DenseFormat.BF16


def _original_of(given: Source, manifest: Manifest | None, work: WorkFolder, progress: Progress) -> Source:
    """Rounding a rounded checkpoint adds the errors up, so start from its original where that is to be had."""
    if not manifest or not manifest.is_rounded:
        return given
    try:
        original = source_named_by(manifest, work.locate)
    except InputError as error:
        progress.say(str(error))
        return given
    progress.say(f"{given.name} is already quantized, so this starts from its original, {original.name}.")
    return original


def _require_whole_blocks(index: ModelIndex, experts: Scheme, dense: Scheme) -> None:
    for role, shape in index.architecture.shapes().items():
        scheme = experts if role.kind is Kind.EXPERT else dense if role.kind in MXFP8_KINDS else PLAIN
        rows, columns = scheme.format.block(scheme)
        if len(shape) == 2 and (shape[0] % rows or shape[1] % columns):
            raise InputError(
                f"The {role.kind} {role.part} matrix of layer {role.layer} is {shape[0]} × {shape[1]}, and "
                f"{scheme} needs multiples of {rows} × {columns}. Choose another target."
            )
