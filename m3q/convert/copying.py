"""Write shards that need no tuning: link those that the source already has, and copy the rest side by side."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from m3q.checkpoint.disk import share
from m3q.checkpoint.header import StoredTensor
from m3q.checkpoint.reader import Checkpoint
from m3q.checkpoint.shards import Shard
from m3q.configs.progress import Progress

_WRITERS = 3  # so that one computes while another waits for the disk


def unchanged_shards(shards: list[Shard], source: Checkpoint, folder: Path) -> dict[str, Path]:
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


def write_shards(shards: list[Shard], twins: dict[str, Path], folder: Path, progress: Progress) -> None:
    def write(shard: Shard) -> bool:
        is_shared = shard.name in twins and share(twins[shard.name], folder / shard.name)
        if not is_shared:
            shard.write(folder, {})
        return is_shared

    waiting = [shard for shard in shards if not shard.is_in(folder)]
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
