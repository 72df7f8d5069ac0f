"""Keep a finished measuring pass, so that a second budget starts at its tuning. A failure here costs only time."""

import shutil
from collections.abc import Callable
from contextlib import suppress

from m3q.checkpoint.disk import clone, hard_link
from m3q.checkpoint.store import WORK_FORMAT, Store
from m3q.checkpoint.writer import copy_file
from m3q.configs.paths import cache_home
from m3q.configs.stored import digest
from m3q.models.architecture import Architecture
from m3q.tuning.measure import result_names

_FREE_MULTIPLE = 4  # a copy takes at most a quarter of what is free beyond the run's own needs


class MeasureCache:
    """An entry is found by `depends_on`, and then by the checksum of the source, which takes long to learn."""

    def __init__(self, architecture: Architecture, checksum: Callable[[], str], *depends_on: object) -> None:
        self._names, self._checksum = result_names(architecture), checksum
        self.folder = cache_home() / "measure" / digest(WORK_FORMAT.version, *depends_on)

    def restore(self, work: Store) -> bool:
        """Whether it completed the measuring pass in the work folder."""
        if not self.folder.exists() or all(map(work.has, self._names)):
            return False
        with suppress(OSError):
            entry = Store(self.folder / self._checksum())
            if all(map(entry.has, self._names)):
                self._copy(entry, work, may_take_space=True)
        return all(map(work.has, self._names))

    def keep(self, work: Store, reserved_bytes: int) -> None:
        """`reserved_bytes` are what the run has yet to write."""
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            size = sum((work.folder / name).stat().st_size for name in self._names)
            shares_disk = self.folder.stat().st_dev == work.folder.stat().st_dev
            has_room = shutil.disk_usage(self.folder).free > _FREE_MULTIPLE * size + shares_disk * reserved_bytes
            self._copy(work, Store(self.folder / self._checksum()), has_room)

    def _copy(self, source: Store, target: Store, may_take_space: bool) -> None:
        for name in (name for name in self._names if not target.has(name)):
            paths = source.folder / name, target.folder / name
            if not clone(*paths) and not hard_link(*paths) and may_take_space:
                copy_file(*paths)
