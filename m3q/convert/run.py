"""`m3q convert`, from the top."""

from dataclasses import replace
from pathlib import Path

import torch

from m3q.checkpoint.disk import require_disk
from m3q.checkpoint.reader import CONFIG_FILE, Checkpoint
from m3q.checkpoint.side_files import MODELOPT_FILE, SideFiles
from m3q.checkpoint.source import Source
from m3q.checkpoint.work import WorkFolder, output_folder
from m3q.checkpoint.writer import write_index
from m3q.configs.card import CARD_FILE
from m3q.configs.conversion import Conversion, Target
from m3q.configs.manifest import MANIFEST_FILE, MEASUREMENT_FILE, PLAN_FILE, Manifest
from m3q.configs.progress import Progress
from m3q.configs.stored import replacing, write_json
from m3q.convert.card import SOURCE_CARD_FILE, model_card
from m3q.convert.checks.findings import CONVERT, Findings
from m3q.convert.checks.structure import check_structure
from m3q.convert.checks.tokenizer import check_tokenizer
from m3q.convert.checks.values import check_values
from m3q.convert.copying import unchanged_shards
from m3q.convert.draft import Draft, Naming
from m3q.convert.original import original_of
from m3q.convert.record import manifest_of
from m3q.convert.target import LosslessJob, TargetJob
from m3q.convert.verify import check_weights
from m3q.errors import CheckError, InputError
from m3q.models.dialects import modelopt
from m3q.models.inventory import quantization_section
from m3q.models.model import Model
from m3q.models.survey import Survey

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
        job = _job_for(conversion, source, survey, work, progress)
        settings = {"source": source.fingerprint(), **conversion.settings, **job.settings}
        if finished := work.admit(settings, overwrite, progress):
            return work.output, finished
        job.require_feasible(work, settings)
        notes = [_ERRORS_ADD_UP] * (was_rounded and not job.keeps_codes) + _inherited_faults(source, survey)
        for note in notes:
            progress.say(f"warning: {note}")

        naming = Naming(Model.load(source), conversion.text_only, conversion.target is Target.BF16)
        draft = job.draft(naming)
        _require_servable(draft, survey, naming.model, job.keeps_codes, conversion.target)
        progress.say(f"Writing {draft.why}.")
        holder, held_manifest = naming.model.checkpoint, earlier
        if given is not source and given.is_complete():  # the user may have mended its template
            holder, held_manifest = Checkpoint.open(given.folder), given_manifest
        side_files = _side_files(holder, held_manifest, keeps_widths=conversion.target is Target.VLLM_NATIVE)
        twins = unchanged_shards(draft.shards, naming.model.checkpoint, work.output) if conversion.link else {}
        waiting = (shard for shard in draft.shards if shard.name not in twins and not shard.is_in(work.staged))
        require_disk([(work.output, sum(shard.nbytes for shard in waiting) + side_files.total_bytes)])

        work.begin(settings)
        side_files.copy_to(work.staged)
        reports = job.write(naming, draft, twins, work, progress)
        findings = _finish_and_verify(draft, work)
        findings.warnings += notes
        manifest = manifest_of(
            draft,
            findings,
            read_from=naming.model.describe(source, settings["source"]),
            earlier=earlier,
            was_rounded=was_rounded,
            settings=settings,
            calibration=job.describe_calibration(),
            reports=reports,
            left_out={**(given_manifest.left_out if given_manifest else {}), **side_files.left_out},
            files=work.staged_files(),
        )
        with replacing(work.staged / CARD_FILE) as file:
            file.write(model_card(manifest, source.folder / CARD_FILE).encode())
        manifest.save(work.staged / MANIFEST_FILE)
        work.publish()
    return work.output, manifest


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


def _side_files(holder: Checkpoint, manifest: Manifest | None, keeps_widths: bool) -> SideFiles:
    replaced = [MANIFEST_FILE, *([] if keeps_widths else [PLAN_FILE, MEASUREMENT_FILE])]
    is_own_card = bool(manifest and manifest.conversion)
    side_files = SideFiles.of(holder, [*replaced, *([CARD_FILE] if is_own_card else [])])
    return side_files.renaming(CARD_FILE, SOURCE_CARD_FILE)


def _finish_and_verify(draft: Draft, work: WorkFolder) -> Findings:
    write_index(work.staged, [shard.name for shard in draft.shards])
    write_json(work.staged / CONFIG_FILE, draft.config)
    if (section := quantization_section(draft.config)).get("quant_method") == modelopt.NAME:
        write_json(work.staged / MODELOPT_FILE, modelopt.side_file(section))
    findings = Findings()
    with findings.catching():
        check_weights(Source.locate(str(work.staged)), findings)
    if findings.problems:
        raise CheckError(
            "\n".join(["The result fails `m3q verify`, so it was not published.", *findings.problems[:10]])
        )
    return findings
