"""Read a checkpoint from the hub through a bounded amount of disk: fetch ahead of the work, and drop after it.

Runs of whole tensors are fetched, and not shards, so a rank takes only its own experts and the shards' layout does
not matter. Shards that are in the hub's cache already are read in place, and never removed.
"""

import shutil
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path

from filelock import FileLock, Timeout

from m3q.checkpoint.header import StoredTensor
from m3q.checkpoint.reader import Checkpoint
from m3q.checkpoint.source import Source
from m3q.configs.progress import Progress
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.formats.base import TensorSpec

_FOLDER = ".m3q-spool"
_CONNECTIONS = 8
_PIECE_BYTES = 256 << 20  # the hub limits the rate of requests


@dataclass(eq=False)
class _Piece:
    """Tensors that lie side by side in a shard: one request, and one file."""

    tensors: list[StoredTensor]
    size: int
    fetched: "Future[None]" = field(default_factory=Future)
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    readers: int = 0


class RangeCache:
    def __init__(self, source: Source, folder: Path, capacity: int) -> None:
        self._source, self._folder, self._capacity = source, folder, capacity
        self._pool, self._stopped = ThreadPoolExecutor(_CONNECTIONS), threading.Event()
        self._changed = threading.Condition()
        self._pieces: dict[_Piece, None] = {}  # the one that was wanted longest ago comes first
        self._piece_of: dict[StoredTensor, _Piece] = {}

    def expect(self, tensors: Sequence[StoredTensor]) -> None:
        """Start on as many as fit, in order."""
        with self._changed:
            wanted = {self._piece_of[tensor] for tensor in tensors if tensor in self._piece_of}
            absent = [tensor for tensor in tensors if tensor not in self._piece_of]
            for piece in _side_by_side(absent, min(_PIECE_BYTES, self._capacity // _CONNECTIONS)):
                if not self._make_room(piece.size, sparing=wanted):
                    break
                wanted.add(self._start(piece))

    @contextmanager
    def opened(self, tensor: StoredTensor, offset: int) -> Iterator[BufferedReader]:
        """Open a tensor's cached bytes, fetching them if need be. `offset` is in the shard, and inside the tensor."""
        with self._changed:
            while tensor not in self._piece_of:
                if self._make_room(tensor.spec.nbytes, sparing=set()):
                    self._start(_Piece([tensor], tensor.spec.nbytes))
                else:
                    self._changed.wait()
            piece = self._piece_of[tensor]
            piece.readers += 1
            self._pieces[piece] = self._pieces.pop(piece)
        try:
            piece.fetched.result()
            with (self._folder / piece.name).open("rb") as file:
                file.seek(offset - piece.tensors[0].offset)
                yield file
        finally:
            with self._changed:
                piece.readers -= 1
                self._wake()

    def close(self) -> None:
        self._stopped.set()
        self._pool.shutdown(cancel_futures=True)

    def _make_room(self, size: int, sparing: set[_Piece]) -> bool:
        excess = sum(piece.size for piece in self._pieces) + size - self._capacity
        idle = (piece for piece in list(self._pieces) if piece.fetched.done() and not piece.readers)
        for piece in (piece for piece in idle if piece not in sparing):
            if excess <= 0:
                break
            (self._folder / piece.name).unlink(missing_ok=True)
            del self._pieces[piece]
            for tensor in piece.tensors:
                del self._piece_of[tensor]
            excess -= piece.size
        return excess <= 0 or not self._pieces

    def _start(self, piece: _Piece) -> _Piece:
        self._pieces[piece] = None
        self._piece_of |= dict.fromkeys(piece.tensors, piece)
        piece.fetched = self._pool.submit(self._fetch, piece)
        piece.fetched.add_done_callback(self._wake)
        return piece

    def _fetch(self, piece: _Piece) -> None:
        first = piece.tensors[0]
        with (self._folder / piece.name).open("wb") as file:
            self._source.remote_file(first.shard).copy(first.offset, first.offset + piece.size, file, self._stopped)

    def _wake(self, *_: object) -> None:
        with self._changed:
            self._changed.notify_all()


def _side_by_side(tensors: Sequence[StoredTensor], limit: int) -> Iterator[_Piece]:
    piece = None
    for tensor in tensors:
        size, place = tensor.spec.nbytes, (tensor.shard, tensor.offset)
        if (
            piece
            and piece.size + size <= limit
            and place == (piece.tensors[0].shard, piece.tensors[0].offset + piece.size)
        ):
            piece.tensors.append(tensor)
            piece.size += size
        else:
            yield from filter(None, [piece])
            piece = _Piece([tensor], size)
    yield from filter(None, [piece])


@dataclass(frozen=True, slots=True)
class _RemoteTensor(StoredTensor):
    whole: StoredTensor  # this may be a part of it
    cache: RangeCache

    @contextmanager
    def opened(self) -> Iterator[BufferedReader]:
        with self.cache.opened(self.whole, self.offset) as file:
            yield file


@dataclass(frozen=True)
class _RemoteCheckpoint(Checkpoint):
    cache: RangeCache

    def expect(self, names: Sequence[str]) -> None:
        tensors = (self.tensors[name] for name in names)
        self.cache.expect([tensor.whole for tensor in tensors if isinstance(tensor, _RemoteTensor)])


@contextmanager
def open_within(source: Source, capacity: int | None) -> Iterator[Checkpoint]:
    """Open a source with at most `capacity` bytes of it on the disk. With None, download all of it."""
    if not capacity or source.is_complete():
        yield source.downloaded()
        return
    described = source.described()
    absent = {shard for shard in {tensor.shard for tensor in described.tensors.values()} if not shard.exists()}
    source.download(leaving=absent)
    with ExitStack() as stack:
        cache = RangeCache(source, stack.enter_context(_own_folder(source)), capacity)
        stack.callback(cache.close)
        tensors = {
            name: _RemoteTensor(tensor.spec, tensor.shard, tensor.offset, tensor, cache)
            if tensor.shard in absent
            else tensor
            for name, tensor in described.tensors.items()
        }
        yield _RemoteCheckpoint(described.folder, described.config, tensors, cache, restore=described.restore)


def check_capacity(
    capacity: int, specs: Mapping[str, TensorSpec], layers: int, readers: int, progress: Progress
) -> None:
    """Refuse a `--max-disk` that cannot work, and warn of a slow one. The readers (ranks, or models) share it."""
    least = readers * max(spec.nbytes for spec in specs.values())
    if capacity < least:
        raise InputError(
            f"--max-disk is {size_text(capacity)}, too little for the largest tensor of each rank or model. "
            f"Give {size_text(least, up=True)} or more."
        )
    if capacity < (two_layers := 2 * sum(spec.nbytes for spec in specs.values()) // layers):
        progress.say(
            f"With --max-disk under about {size_text(two_layers)}, the work waits, and fetches some tensors again."
        )


def clear_leftovers(source: Source) -> None:
    """Delete the range caches of runs that were killed."""
    for left in (path for path in _home(source).glob("*") if path.is_dir()):
        with suppress(Timeout), FileLock(left.with_suffix(".lock"), timeout=0):
            shutil.rmtree(left, ignore_errors=True)


def _home(source: Source) -> Path:
    """Return the folder for range caches: beside the model's snapshots, on the disk meant for downloads."""
    return source.root.parents[1] / _FOLDER


@contextmanager
def _own_folder(source: Source) -> Iterator[Path]:
    clear_leftovers(source)
    folder = _home(source) / uuid.uuid4().hex
    with FileLock(folder.with_suffix(".lock")):
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    folder.with_suffix(".lock").unlink(missing_ok=True)
