"""`m3q convert`, from the top, and the two targets that change no value."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from m3q.checkpoint.checksums import cached_checksum
from m3q.checkpoint.header import StoredTensor
from m3q.checkpoint.ownership import output_folder
from m3q.checkpoint.reader import Checkpoint
from m3q.checkpoint.work import WorkFolder
from m3q.checkpoint.writer import Shard, clone, copy_file, hard_link, require_disk
from m3q.configs.budget import has_fp8_cache
from m3q.configs.manifest import Manifest
from m3q.configs.progress import Progress
from m3q.configs.recipe import Conversion, Target
from m3q.convert.naming import Naming, decoded_layout
from m3q.convert.native import native_layout
from m3q.convert.result import OWN_FILES, Converted, inherited_faults, require_servable
from m3q.models.index import ModelIndex
from m3q.models.model import Model
from m3q.quantize.output import Output

_WRITERS = 3  # so that one computes while another waits for the disk


@torch.no_grad()
def convert(
    name: str, conversion: Conversion, folder: Path | None, *, overwrite: bool = False, progress: Progress
) -> tuple[Path, Manifest]:
    folder = output_folder(name, folder, conversion.target)
    if conversion.rounds:
        from m3q.convert.fp4 import convert_to_fp4  # the tuner's imports would double a quick conversion

        return folder, convert_to_fp4(name, conversion, folder, overwrite, progress)
    with WorkFolder.locked(folder) as work:
        return folder, _convert_losslessly(name, conversion, work, overwrite, progress)


def _convert_losslessly(
    name: str, conversion: Conversion, work: WorkFolder, overwrite: bool, progress: Progress
) -> Manifest:
    source, is_native = work.locate(name), conversion.target is Target.VLLM_NATIVE
    index, given = ModelIndex.open(source), Manifest.of(source.folder)
    index.inventory.require_sound()
    output = Output.of(work, source, index, holder=source, keeps_widths=is_native)
    output = output.with_settings(conversion.settings, conversion.serving(given.serving if given else None))
    if finished := work.check_resume(output.identity, overwrite, progress):
        return finished

    notes = inherited_faults(output, progress)
    naming = Naming(Model.load(source), conversion.text_only, for_transformers=not is_native)
    layout = native_layout(naming, has_fp8_cache(output.identity.serving)) if is_native else decoded_layout(naming)
    require_servable(layout, conversion.target, progress, kept_from=(index, naming.model) if is_native else None)
    twins = Twins.of(layout.shards, naming.model.checkpoint, work, link=conversion.link)
    waiting = (shard for shard in layout.shards if shard.name not in twins.shared and not shard.is_in(work.staged))
    require_disk([(work.output, sum(shard.nbytes for shard in waiting) + output.side_files.current().total_bytes)])

    output.begin(OWN_FILES)
    write_shards(layout.shards, twins, work, progress)
    return Converted(output, given, replace(layout, notes=layout.notes + notes)).publish(progress)


@dataclass(frozen=True)
class Twins:
    """The source's files that equal a shard of the output, and a way to reuse them that takes no disk."""

    paths: dict[str, Path]  # by the output's name
    shared: dict[str, Path]  # those that `share` can reuse; the others are copied whole
    share: Callable[[Path, Path], bool]

    @classmethod
    def of(cls, shards: list[Shard], source: Checkpoint, work: WorkFolder, *, link: bool) -> "Twins":
        paths, probe = _unchanged_shards(shards, source), work.folder / "clone"
        near = {name: path for name, path in paths.items() if path.stat().st_dev == work.output.stat().st_dev}
        can_clone = bool(near) and clone(next(iter(near.values())), probe)
        probe.unlink(missing_ok=True)
        return cls(paths, near if link or can_clone else {}, hard_link if link else clone)


def _unchanged_shards(shards: list[Shard], source: Checkpoint) -> dict[str, Path]:
    """Map each shard to a source file that equals it tensor for tensor, if there is one."""
    sizes, twins = Counter(tensor.shard for tensor in source.tensors.values()), {}
    for shard in shards:
        first = next(iter(shard.entries.values())).content
        if not isinstance(first, StoredTensor) or sizes[first.shard] != len(shard.entries):
            continue
        is_same = all(entry.content == source.tensors.get(name, name) for name, entry in shard.entries.items())
        is_whole = all(source.tensors[name].shard == first.shard for name in shard.entries) if is_same else False
        if is_whole:
            twins[shard.name] = first.shard
    return twins


def write_shards(shards: list[Shard], twins: Twins, work: WorkFolder, progress: Progress) -> None:
    input_names = {path: name for name, path in work.inputs.paths.items()}

    def write(shard: Shard) -> bool:
        if twin := twins.shared.get(shard.name):
            checksum = work.inputs.checksum(input_names[twin]) if twin in input_names else cached_checksum(twin)
            if twins.share(twin, work.staged / shard.name):
                work.note_staged(shard.name, str(checksum), resumable=True)
                return True
        if twin := twins.paths.get(shard.name):  # one checksum then serves the source's file and the copy
            checksum = copy_file(twin, work.staged / shard.name)
            if twin in input_names:
                work.inputs.learn(input_names[twin], checksum)
            work.note_staged(shard.name, checksum, resumable=True)
            return False
        with ThreadPoolExecutor(1) as hasher:  # beside the copy, so that the disk is read once for both
            hashed = hasher.map(work.inputs.checksum, [input_names[p] for p in shard.sources & input_names.keys()])
            work.stage_shard(shard, {})
            list(hashed)
        return False

    waiting = [shard for shard in shards if not work.has_shard(shard)]
    if len(waiting) < len(shards):
        progress.say(f"Going on: {len(shards) - len(waiting)} of {len(shards)} shards were already finished.")
    pool = ThreadPoolExecutor(_WRITERS)
    try:
        results = pool.map(write, waiting)
        shared = sum(next(results) for _ in progress.track("Writing", range(len(waiting)), len(shards)))
    finally:
        pool.shutdown(cancel_futures=True)
    if shared:
        progress.say(f"{shared} of {len(shards)} shards did not change, and share their disk space with the source's.")
