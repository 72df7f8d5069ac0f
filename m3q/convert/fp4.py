"""`--target nvfp4` and `mxfp4`: the experts go through the tuner, and the rest is kept or rounded to MXFP8."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from m3q.checkpoint.shards import Entry, Shard
from m3q.checkpoint.source import Source
from m3q.checkpoint.work import Identity, WorkFolder
from m3q.configs.conversion import Conversion, DenseFormat, Dialect, RouterDtype, Target
from m3q.configs.effort import Effort
from m3q.configs.progress import Progress
from m3q.configs.scheme import MXFP4, MXFP8, NVFP4, PLAIN, Scheme
from m3q.convert.copying import Twins
from m3q.convert.decoded import layer_shards
from m3q.convert.draft import Draft, Naming, specs_of
from m3q.convert.repack import rows_of
from m3q.convert.watching import input_scales, round_router
from m3q.errors import InputError
from m3q.formats import nvfp4
from m3q.formats.fp4 import Fp4Weight
from m3q.formats.mxfp4 import Mxfp4
from m3q.formats.mxfp8 import Mxfp8
from m3q.formats.nvfp4 import Nvfp4
from m3q.formats.spec import Shape, TensorSpec
from m3q.models.dialects import compressed_tensors, modelopt
from m3q.models.layer import Dispatch, Expert, Layer
from m3q.models.roles import DOWN, GATE, GATE_UP, MXFP8_KINDS, UP, Kind, Role
from m3q.models.stream import StreamedModel
from m3q.models.survey import Survey
from m3q.tuning.device import limited_memory
from m3q.tuning.grids import Rounded
from m3q.tuning.job import TuningJob
from m3q.tuning.measure import measure
from m3q.tuning.passes import Report, Tensors, TuningPass
from m3q.tuning.resources import require_room
from m3q.tuning.task import LayerTask
from m3q.tuning.team_store import TeamStore

_ROW_MULTIPLE = 32  # for the tuner's blocks of rows


@dataclass(frozen=True)
class Fp4Job:
    conversion: Conversion
    tuning: TuningJob
    keeps_codes: bool  # the source's experts are in the target's format already

    @classmethod
    def prepare(
        cls, source: Source, survey: Survey, conversion: Conversion, work: WorkFolder, progress: Progress
    ) -> "Fp4Job":
        keeps_codes = not source.adapter and all(stored.scheme == conversion.scheme for stored in survey.experts)
        if keeps_codes:
            progress.say(f"The experts are {conversion.scheme} already, so their codes are kept as they are.")
        recipe = replace(conversion, effort=Effort.RTN) if keeps_codes else conversion
        is_watched = conversion.has_input_scales or conversion.router_dtype is RouterDtype.BF16
        return cls(conversion, TuningJob.prepare(source, recipe, work, progress, is_watched=is_watched), keeps_codes)

    @property
    def scheme(self) -> Scheme:
        return NVFP4 if self.conversion.target is Target.NVFP4 else MXFP4

    @property
    def storage(self) -> Nvfp4 | Mxfp4:
        if self.scheme == MXFP4:
            return Mxfp4()
        return nvfp4.MODELOPT if self.conversion.chosen_dialect is Dialect.MODELOPT else nvfp4.COMPRESSED_TENSORS

    def is_mxfp8(self, role: Role, shape: Shape) -> bool:
        return self.conversion.dense_format is DenseFormat.MXFP8 and role.kind in MXFP8_KINDS and len(shape) == 2

    @property
    def settings(self) -> dict[str, Any]:
        return self.tuning.settings

    def describe_calibration(self) -> dict[str, Any] | None:
        return self.tuning.describe_calibration()

    def draft(self, naming: Naming) -> Draft:
        return Fp4Output(self, naming).draft()

    def write(self, naming: Naming, draft: Draft, twins: Twins, work: WorkFolder, progress: Progress) -> list[Report]:
        return Fp4Output(self, naming).write(work, progress)

    def require_feasible(self, work: WorkFolder, run: Identity) -> None:
        total = 0
        for role, shape in self.tuning.architecture.shapes().items():
            scheme = self.scheme if role.kind is Kind.EXPERT else MXFP8 if self.is_mxfp8(role, shape) else None
            if scheme and (shape[1] % scheme.group_size or shape[0] % _ROW_MULTIPLE):
                raise InputError(
                    f"The {role.kind} {role.part} matrix of layer {role.layer} is {shape[0]} × {shape[1]}, and "
                    f"{scheme} needs multiples of {_ROW_MULTIPLE} × {scheme.group_size}. Choose another target."
                )
            total += round(math.prod(shape) * (scheme.bits / 8 + 1 / scheme.group_size if scheme else 2))
        require_room(self.tuning, self.tuning.measured_windows(for_widths=False), total, work, run)


@dataclass(frozen=True)
class Fp4Output:
    job: Fp4Job
    naming: Naming

    @cached_property
    def shards(self) -> dict[int | None, Shard]:
        return layer_shards(self.naming, self.naming.roles, self._parts)

    def draft(self) -> Draft:
        conversion, shards = self.job.conversion, list(self.shards.values())
        survey = Survey.of(self.naming.config(), specs_of(shards))
        if conversion.chosen_dialect is Dialect.MODELOPT:
            section = modelopt.write(survey)
        else:
            section = compressed_tensors.write(survey, mxfp4_activations=conversion.rounds_activations)
        why = (
            f"{self.job.scheme}, {'W4A4' if conversion.rounds_activations else 'W4A16'}, in the "
            f"{conversion.chosen_dialect} dialect, which vLLM serves with no plugin"
        )
        left_out = self.naming.left_out(self.naming.model.inventory.activation_scales)
        return Draft(shards, self.naming.config(section), left_out, why)

    def write(self, work: WorkFolder, progress: Progress) -> list[Report]:
        tuning = self.job.tuning
        stream = StreamedModel(self.naming.model, tuning.windows.shape[1], tuning.device)
        tuning.remember_windows(work)
        if not work.has_shard(self.shards[None]):
            work.stage_shard(self.shards[None], {})
        with limited_memory(tuning.device, tuning.recipe.max_memory), work.inputs.hashing_in_background():
            if len(windows := tuning.measured_windows(for_widths=False)):
                measure(stream, windows, None, tuning.recipe.seed, TeamStore(work), progress)
                work.confirm_inputs()
            tuning_pass = TuningPass(tuning, stream, TeamStore(work), progress)
            return tuning_pass.run(self.shards, partial(self._convert_layer, tuning_pass))

    def _parts(self, role: Role) -> dict[str, Entry]:
        model, shape = self.naming.model, self.naming.model.shape(role)
        if role.kind is Kind.EXPERT:
            return self._expert_parts(role, shape)
        if self.job.is_mxfp8(role, shape):
            layout = Mxfp8().layout(shape, {})
            return {suffix: Entry(spec, partial(self._mxfp8_part, role, suffix)) for suffix, spec in layout.items()}
        if role.kind is Kind.ROUTER and role.part == "weight" and self.job.conversion.router_dtype is RouterDtype.BF16:
            return {"weight": Entry(TensorSpec("BF16", shape), lambda: model.weight(role).bfloat16())}
        return {"weight": model.unquantized(role)}

    def _mxfp8_part(self, role: Role, suffix: str) -> torch.Tensor:
        return Mxfp8().round_to_nearest(self.naming.model.weight(role, self.job.tuning.device))[suffix]

    def _expert_parts(self, role: Role, shape: Shape) -> dict[str, Entry]:
        storage, model = self.job.storage, self.naming.model
        parts = {suffix: Entry(spec) for suffix, spec in storage.layout(shape, {}).items()}
        if self.job.keeps_codes:
            kept, stored = rows_of(model, role), model.stored(role)
            parts["weight_scale"] = kept["weight_scale"]
            if isinstance(storage, Nvfp4) and isinstance(before := stored.storage, Nvfp4):
                overall = partial(model.checkpoint.read, stored.tensors[before.global_scale])
                parts[storage.codes] = kept[before.codes]
                parts[storage.global_scale] = Entry(storage.scalar, lambda: storage.translated(overall(), before))
            else:
                parts["weight_packed"] = kept["weight_packed"]
        if isinstance(storage, Nvfp4) and self.job.conversion.has_input_scales:
            parts[storage.input_scale] = Entry(storage.scalar)
        return parts

    def _convert_layer(self, tuning_pass: TuningPass, layer: Layer, hidden: Tensors) -> tuple[Tensors, Report]:
        job, storage, made = self.job, self.job.storage, {}

        def add(role: Role, parts: Tensors) -> None:
            made.update({self.naming.family.tensor_name(role, suffix): part.cpu() for suffix, part in parts.items()})

        def emit(role: Role, weight: Rounded) -> None:
            assert isinstance(weight, Fp4Weight)
            parts = _parts_of(role.part)
            for part, matrix in zip(parts, weight.split(len(weight.packed) // len(parts)), strict=True):
                add(role._replace(part=part), storage.encode(matrix))

        def watch(dispatch: Dispatch, number: int, expert: Expert) -> None:
            assert isinstance(storage, Nvfp4)
            for fused, scale in input_scales(dispatch, number, expert, layer.architecture.activation).items():
                for part in _parts_of(fused):
                    add(Role(Kind.EXPERT, part, layer.index, number), {storage.input_scale: storage.stored(scale)})

        rounds_router = layer.has_experts and job.conversion.router_dtype is RouterDtype.BF16
        routing = round_router(layer, hidden["quantized"]) if rounds_router else {}
        watcher = watch if job.conversion.has_input_scales else None
        task = LayerTask(
            layer, lambda role: job.scheme if role.kind is Kind.EXPERT else PLAIN, emit, job.conversion.seed, watcher
        )
        report = tuning_pass.run_engine(task, hidden)
        if job.keeps_codes:  # the engine's rounding served only to carry the activations
            report.pop("weight_error", None)
        return made, report | routing


def _parts_of(fused: str) -> tuple[str, ...]:
    return (GATE, UP) if fused == GATE_UP else (DOWN,)
