"""`m3q convert`, from the top."""

from dataclasses import replace
from pathlib import Path

import torch

from m3q.checkpoint.checksums import InputFiles
from m3q.checkpoint.disk import require_disk
from m3q.checkpoint.ownership import output_folder, require_ancestors_spared
from m3q.checkpoint.publish import begin, complete, publish, require_undamaged, side_files_of
from m3q.checkpoint.side_files import MODELOPT_FILE
from m3q.checkpoint.source import Source
from m3q.checkpoint.work import Identity, WorkFolder
from m3q.configs.conversion import Conversion, Target
from m3q.configs.manifest import Manifest
from m3q.configs.progress import Progress
from m3q.configs.stored import json_bytes, read_json
from m3q.convert.checks.findings import CONVERT, Findings
from m3q.convert.checks.structure import check_structure
from m3q.convert.checks.tokenizer import check_tokenizer
from m3q.convert.checks.values import check_values
from m3q.convert.copying import Twins
from m3q.convert.draft import Draft, Naming
from m3q.convert.original import original_of
from m3q.convert.record import manifest_of, serving_of
from m3q.convert.target import LosslessJob, TargetJob
from m3q.convert.verify import check_weights
from m3q.errors import CheckError, InputError
from m3q.models.dialects import modelopt
from m3q.models.inventory import quantization_section
from m3q.models.model import Model
from m3q.models.provenance import describe_source
from m3q.models.survey import Survey
from m3q.models.tokenizer import tokenizer_overrides

_ERRORS_ADD_UP = (
    "The input is already quantized, and no original was found, so the errors of both roundings add up. "
    "Convert the unquantized model if you can."
)


@torch.no_grad()
def convert(
    name: str, conversion: Conversion, folder: Path | None, *, overwrite: bool = False, progress: Progress
) -> tuple[Path, Manifest]:
    with WorkFolder.locked(output_folder(name, folder, conversion.target)) as work:
        given = work.locate(name)
        source = original_of(given, work, progress) if conversion.scheme else given
        survey, earlier, given_manifest = Survey.open(source), Manifest.of(source.folder), Manifest.of(given.folder)
        if conversion.scheme and given_manifest and given_manifest.settings.get("text_only"):
            conversion = replace(conversion, text_only=True)  # the original must not bring the tower back
        survey.inventory.require_sound()
        was_rounded = survey.is_coarse or bool(earlier and earlier.is_rounded)
        require_ancestors_spared(work.output, given.folder)
        inputs = InputFiles(source.files())
        job = _job_for(conversion, source, survey, work, progress)
        holder = given if given is source or given.is_complete() else source  # the user may have mended its template
        keeps_widths = conversion.target is Target.VLLM_NATIVE
        side_files = side_files_of(holder, tokenizer_overrides(holder), keeps_widths=keeps_widths)
        settings = {"source": source.fingerprint(), **conversion.settings, **job.settings}
        serving = given_manifest and given_manifest.serving
        run = Identity(settings, inputs, None if holder.revision else side_files, serving)
        if finished := work.check_resume(run, overwrite, progress):
            return work.output, finished

        job.require_feasible(work, run)
        notes = [_ERRORS_ADD_UP] * (was_rounded and not job.keeps_codes) + _inherited_faults(source, survey)
        for note in notes:
            progress.say(f"warning: {note}")

        naming = Naming(Model.load(source), conversion.text_only, conversion.target is Target.BF16)
        draft = job.draft(naming)
        _require_servable(draft, survey, naming.model, job.keeps_codes, conversion.target)
        progress.say(f"Writing {draft.why}.")
        twins = Twins.of(draft.shards, naming.model.checkpoint, work, link=conversion.link)
        waiting = (shard for shard in draft.shards if shard.name not in twins.paths and not shard.is_in(work.staged))
        side_files = side_files.current()
        require_disk([(work.output, sum(shard.nbytes for shard in waiting) + side_files.total_bytes)])

        own_files = _own_files(draft, source.folder)
        begin(work, run, side_files, list(own_files))
        reports = job.write(naming, draft, twins, work, progress)
        require_undamaged(source, work.confirm_inputs())
        for file, content in own_files.items():
            work.stage(file, content)
        side_files = side_files.current()
        files = complete(work, side_files, draft.shards, draft.config, list(own_files))
        findings = _verified(work)
        findings.warnings += notes
        manifest = manifest_of(
            draft,
            findings,
            read_from=describe_source(source, survey, run),
            earlier=earlier,
            was_rounded=was_rounded,
            settings=settings,
            serving=serving,
            calibration=job.describe_calibration(),
            reports=reports,
            left_out=given_manifest.left_out if given_manifest else {},
            files=files,
        )
        return work.output, publish(work, run, manifest, side_files, serving_of(manifest), progress)


def _job_for(conversion: Conversion, source: Source, survey: Survey, work: WorkFolder, progress: Progress) -> TargetJob:
    if not conversion.scheme:
        return LosslessJob(conversion.target)
    from m3q.convert.fp4 import Fp4Job  # the tuner's imports would double a quick conversion

    return Fp4Job.prepare(source, survey, conversion, work, progress)


def _inherited_faults(source: Source, survey: Survey) -> list[str]:
    """No conversion can mend the tokenizer, and a user can: so these are said early, and stop nothing."""
    findings = Findings()
    check_tokenizer(source.folder, survey.architecture.vocab_size, findings)
    return findings.problems


def _require_servable(draft: Draft, source: Survey, model: Model, keeps_codes: bool, target: Target) -> None:
    findings = Findings()
    check_structure(draft.survey, findings)
    if keeps_codes and target is not Target.BF16:
        check_values(source, model.checkpoint, findings, must_be_symmetric=True)
    if findings.problems:
        raise InputError(f"{target} cannot hold this checkpoint. {findings.problems[0].removesuffix(CONVERT)}")


def _own_files(draft: Draft, source: Path) -> dict[str, bytes]:
    if (section := quantization_section(draft.config)).get("quant_method") != modelopt.NAME:
        return {}
    earlier = read_json(source / MODELOPT_FILE) if (source / MODELOPT_FILE).is_file() else None
    return {MODELOPT_FILE: json_bytes(modelopt.side_file(section, earlier))}


def _verified(work: WorkFolder) -> Findings:
    findings = Findings()
    with findings.catching():
        check_weights(Source.locate(str(work.staged)), findings)
    if findings.problems:
        raise CheckError(
            "\n".join(["The result fails `m3q verify`, so it was not published.", *findings.problems[:10]])
        )
    return findings
