"""Rounding a rounded checkpoint adds the errors up, so the FP4 targets start from the original where they can."""

from m3q.checkpoint.ownership import require_outside
from m3q.checkpoint.source import Source, source_named_by
from m3q.checkpoint.work import WorkFolder
from m3q.configs.manifest import Manifest
from m3q.configs.progress import Progress
from m3q.errors import InputError


def original_of(given: Source, work: WorkFolder, progress: Progress) -> Source:
    manifest = Manifest.of(given.folder)
    if not manifest or not manifest.is_rounded:
        return given
    try:
        original = source_named_by(manifest, work.locate)
    except InputError as error:
        progress.say(str(error))
        return given
    require_outside(work.output, original.folder)
    progress.say(f"{given.name} is already quantized, so this starts from its original, {original.name}.")
    return original
