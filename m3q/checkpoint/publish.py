"""The end of every run: complete the staged checkpoint, give it a card and a manifest, and put it in place."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from m3q.checkpoint.card import Serving, model_card
from m3q.checkpoint.checksums import cached_checksum
from m3q.checkpoint.ownership import is_as_written, require_replaceable
from m3q.checkpoint.reader import CONFIG_FILE, INDEX_FILE
from m3q.checkpoint.shards import Shard
from m3q.checkpoint.side_files import SideFiles
from m3q.checkpoint.source import Source
from m3q.checkpoint.work import Identity, WorkFolder
from m3q.checkpoint.writer import index_of
from m3q.configs.card import CARD_FILE
from m3q.configs.manifest import MANIFEST_FILE, MEASUREMENT_FILE, PLAN_FILE, Manifest
from m3q.configs.progress import Progress
from m3q.configs.stored import json_bytes
from m3q.errors import InputError


def side_files_of(source: Source, overrides: Mapping[str, bytes | None], *, keeps_widths: bool) -> SideFiles:
    """The plan and measurement hold only while the widths do. A card that m3q wrote is replaced, and any other kept."""
    manifest, reserved = Manifest.of(source.folder), [] if keeps_widths else [PLAN_FILE, MEASUREMENT_FILE]
    if manifest and (is_as_written(source.folder, CARD_FILE, manifest) if manifest.checksums else manifest.conversion):
        reserved.append(CARD_FILE)
    return SideFiles(source.folder, reserved, overrides)


def begin(work: WorkFolder, run: Identity, side_files: SideFiles, own_files: Sequence[str]) -> None:
    """Start or resume. Side files are copied now, so that a fault in one shows before the long work."""
    new = dict.fromkeys([CONFIG_FILE, INDEX_FILE, CARD_FILE, *own_files]) | side_files.checksums()
    require_replaceable(work.output, new)
    work.begin(run)
    work.stage_side_files(side_files)


def require_undamaged(source: Source, checksums: Mapping[str, str | None]) -> None:
    """Hold the shards that were read against their own manifest: new checksums must not vouch for old damage."""
    manifest = Manifest.of(source.folder)
    for name, written in manifest.checksums.items() if manifest and not source.revision else ():
        if name.endswith(".safetensors") and (checksums.get(name) or cached_checksum(source.folder / name)) != written:
            raise InputError(
                f"{source.folder / name} is not what m3q wrote. Copy or make it again. If you changed it on purpose, "
                f"delete {MANIFEST_FILE} there."
            )


def complete(
    work: WorkFolder, side_files: SideFiles, shards: Sequence[Shard], config: Mapping[str, Any], own: Sequence[str]
) -> list[str]:
    """Make the staged folder a checkpoint, with the side files as they are now. Returns the names of its files."""
    work.stage_side_files(side_files)
    work.stage(INDEX_FILE, json_bytes(index_of(work.staged, [shard.name for shard in shards])))
    work.stage(CONFIG_FILE, json_bytes(config))
    names = [*side_files.contents(), *(shard.name for shard in shards), INDEX_FILE, CONFIG_FILE, *own]
    return list(work.keep_staged(names))


def publish(
    work: WorkFolder, run: Identity, manifest: Manifest, side_files: SideFiles, serving: Serving, progress: Progress
) -> Manifest:
    """`manifest.files` are those of `complete`. Returns the manifest as it is written."""
    manifest = replace(manifest, left_out=manifest.left_out | side_files.left_out)
    work.stage(CARD_FILE, model_card(manifest, serving, side_files.folder / CARD_FILE).encode())
    checksums = work.keep_staged([*manifest.files, CARD_FILE])
    files = sorted([*checksums, MANIFEST_FILE])
    manifest = replace(manifest, files=files, checksums=checksums, input_checksum=run.checksum())
    work.publish(manifest, progress)
    return manifest
