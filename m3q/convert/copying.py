"""Write shards that need no tuning: clone those that the source already has, and copy the rest side by side."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from m3q.checkpoint.checksums import cached_checksum
from m3q.checkpoint.disk import clone, hard_link
from m3q.checkpoint.header import StoredTensor
from m3q.checkpoint.reader import Checkpoint
from m3q.checkpoint.shards import Shard
from m3q.checkpoint.work import WorkFolder
from m3q.configs.progress import Progress

_WRITERS = 3  # so that one computes while another waits for the disk


@dataclass(frozen=True)
class Twins:
    """The source's files that equal a shard of the output, and a way to reuse them that takes no disk."""

    paths: dict[str, Path]  # by the output's name
    share: Callable[[Path, Path], bool]

    @classmethod
    def of(cls, shards: list[Shard], source: Checkpoint, work: WorkFolder, *, link: bool) -> "Twins":
        paths, probe = _unchanged_shards(shards, source, work.output), work.folder / "clone"
        can_clone = bool(paths) and clone(next(iter(paths.values())), probe)
        probe.unlink(missing_ok=True)
        return cls(paths if link or can_clone else {}, hard_link if link else clone)


def _unchanged_shards(shards: list[Shard], source: Checkpoint, folder: Path) -> dict[str, Path]:
    """For each shard that a source file on the folder's disk equals tensor for tensor, that file."""
    sizes, twins = Counter(tensor.shard for tensor in source.tensors.values()), {}
    for shard in shards:
        first = next(iter(shard.entries.values())).content
        if not isinstance(first, StoredTensor) or sizes[first.shard] != len(shard.entries):
            continue
        is_same = all(entry.content == source.tensors.get(name, name) for name, entry in shard.entries.items())
        is_whole = all(source.tensors[name].shard == first.shard for name in shard.entries) if is_same else False
        if is_whole and first.shard.stat().st_dev == folder.stat().st_dev:
            twins[shard.name] = first.shard
    return twins


def write_shards(shards: list[Shard], twins: Twins, work: WorkFolder, progress: Progress) -> None:
    input_names = {path: name for name, path in work.inputs.paths.items()}

    def write(shard: Shard) -> bool:
        if twin := twins.paths.get(shard.name):
            checksum = work.inputs.checksum(input_names[twin]) if twin in input_names else cached_checksum(twin)
            if twins.share(twin, work.staged / shard.name):
                work.note_staged(shard.name, str(checksum), resumable=True)
                return True
        work.stage_shard(shard, {})
        for path in shard.sources & input_names.keys():  # while it is still in the page cache
            work.inputs.checksum(input_names[path])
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
