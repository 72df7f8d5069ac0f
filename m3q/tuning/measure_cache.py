"""Keep a finished measuring pass, so that a second budget starts at its tuning. A failure here costs only time."""

import shutil
from contextlib import suppress
from pathlib import Path

from m3q.checkpoint.disk import share
from m3q.checkpoint.work import WORK_FORMAT, Store
from m3q.configs.paths import cache_home
from m3q.configs.stored import digest, replacing
from m3q.models.architecture import Architecture
from m3q.tuning.measure import is_measured, result_names

_FREE_MULTIPLE = 4  # a copy takes at most a quarter of what is free beyond the run's own needs


class MeasureCache:
    def __init__(self, architecture: Architecture, *depends_on: object) -> None:
        self._architecture, self._names = architecture, result_names(architecture)
        self.folder = cache_home() / "measure" / digest(WORK_FORMAT.version, *depends_on)

    def restore(self, work: Store) -> bool:
        if is_measured(work, self._architecture) or not all((self.folder / name).exists() for name in self._names):
            return False
        with suppress(OSError):
            self._copy(self.folder, work.folder, may_take_space=True)
        return is_measured(work, self._architecture)

    def keep(self, work: Store, reserved_bytes: int) -> None:
        """`reserved_bytes` are what the run has yet to write."""
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            size = sum((work.folder / name).stat().st_size for name in self._names)
            shares_disk = self.folder.stat().st_dev == work.folder.stat().st_dev
            has_room = shutil.disk_usage(self.folder).free > _FREE_MULTIPLE * size + shares_disk * reserved_bytes
            self._copy(work.folder, self.folder, has_room)

    def _copy(self, source: Path, target: Path, may_take_space: bool) -> None:
        for name in self._names:
            if not (target / name).exists() and not share(source / name, target / name) and may_take_space:
                with (source / name).open("rb") as original, replacing(target / name) as copy:
                    shutil.copyfileobj(original, copy)
