"""Checksums of files: XXH3-128, as `xxhsum -H2` prints it. It is faster than any disk, and guards against accidents."""

import json
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_128

from m3q.configs.stored import digest, replacing
from m3q.configs.units import cache_home
from m3q.errors import InputError

LARGE_FILE_BYTES = 32 << 20  # a smaller file is simply read again
_CHUNK_BYTES = 4 << 20

Stamp = list[int]


class _Stopped(Exception):
    pass


def stamp_of(path: Path) -> Stamp:
    """Return the metadata that changes whenever the file does. It is empty for a file that is gone."""
    try:
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns]


def checksum_of(content: bytes) -> str:
    return xxh3_128(content).hexdigest()


def read_checksum(path: Path, stopped: threading.Event | None = None) -> str | None:
    """Read the whole file. None if there is no such file."""
    if not path.is_file():
        return None
    total, buffer = xxh3_128(), memoryview(bytearray(_CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            total.update(buffer[:count])
            if stopped and stopped.is_set():
                raise _Stopped
    return total.hexdigest()


def cached_checksum(path: Path, stopped: threading.Event | None = None) -> str | None:
    """Checksum a file. A large one is read once, and known by its stamp from then on."""
    stamp = stamp_of(path)
    if not stamp or stamp[0] < LARGE_FILE_BYTES:
        return read_checksum(path)
    entry = cache_home() / "checksums" / digest(os.path.realpath(path))
    with suppress(OSError, ValueError, TypeError):
        known, seal = json.loads(entry.read_bytes())
        if seal == digest(stamp, known):
            return str(known)
    found = read_checksum(path, stopped)
    with suppress(OSError), replacing(entry) as file:
        file.write(json.dumps([found, digest(stamp, found)]).encode())
    return found


class InputFiles:
    """The files that a run reads, as they were when it began. Large ones are hashed beside the work, not before it."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self.paths = paths
        self._stamps = {name: stamp_of(path) for name, path in paths.items()}
        self._checksums: dict[str, str | None] = {}
        self._locks = {name: threading.Lock() for name in paths}
        for name, stamp in self._stamps.items():
            if not stamp or stamp[0] < LARGE_FILE_BYTES:
                self.checksum(name)

    def checksum(self, name: str, stopped: threading.Event | None = None) -> str | None:
        with self._locks[name]:
            if name not in self._checksums:
                found = cached_checksum(self.paths[name], stopped)
                if stamp_of(self.paths[name]) != self._stamps[name]:
                    raise self._changed(name)
                self._checksums[name] = found
            return self._checksums[name]

    def learn(self, name: str, checksum: str) -> None:
        """Take the checksum of a file that was just read whole."""
        with self._locks[name]:
            known = self._checksums.get(name)
            if checksum != known if known else stamp_of(self.paths[name]) != self._stamps[name]:
                raise self._changed(name)
            self._checksums[name] = checksum

    def checksums(self) -> dict[str, str | None]:
        return {name: self.checksum(name) for name in self.paths}

    @contextmanager
    def hashing_in_background(self) -> Iterator[None]:
        """Hash the files on a thread. It goes in shard order, to share the page cache with the first pass."""
        stopped = threading.Event()

        def hash_all() -> None:
            with suppress(_Stopped, InputError, OSError):  # whoever needs the checksum meets the fault again
                for name in self.paths:
                    self.checksum(name, stopped)

        (thread := threading.Thread(target=hash_all, daemon=True)).start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def require_unchanged(self) -> None:
        for name, path in self.paths.items():
            if (stamp := stamp_of(path)) != self._stamps[name]:
                # A new link, owner or time changes the stamp too.
                if name not in self._checksums or cached_checksum(path) != self._checksums[name]:
                    raise self._changed(name)
                self._stamps[name] = stamp

    def state(self) -> dict[str, tuple[Stamp, str | None]]:
        """Each file's stamp, and its checksum if that is known yet."""
        return {name: (stamp, self._checksums.get(name)) for name, stamp in self._stamps.items()}

    def changed_since(self, state: Mapping[str, tuple[Stamp, str | None]]) -> list[str]:
        """The files that are not known to be what they were in an earlier `state`."""

        def is_same(name: str, stamp: Stamp, checksum: str | None) -> bool:
            return stamp == self._stamps[name] or (checksum is not None and checksum == self.checksum(name))

        both = sorted(state.keys() & self.paths.keys())
        return sorted(state.keys() ^ self.paths.keys()) + [name for name in both if not is_same(name, *state[name])]

    def _changed(self, name: str) -> InputError:
        return InputError(
            f"{self.paths[name]} was changed or removed during the run, and nothing made since then was kept. "
            "Restore it and run the same command to go on, or add --overwrite to start again from what is there now."
        )
