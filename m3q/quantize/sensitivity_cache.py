"""Keep a finished measuring pass, so that another budget or target starts at its tuning. A failure costs only time."""

import shutil
from contextlib import suppress
from itertools import chain

from m3q import __version__
from m3q.checkpoint.store import WORK_FORMAT, Store
from m3q.checkpoint.writer import clone, copy_file, hard_link
from m3q.configs.progress import Progress
from m3q.configs.stored import digest
from m3q.configs.units import cache_home
from m3q.quantize.job import Job
from m3q.quantize.output import Output
from m3q.quantize.sensitivity import result_names

_FREE_MULTIPLE = 4  # a copy takes at most a quarter of what is free beyond the run's own needs


class SensitivityCache:
    """Finished measuring passes in `M3Q_CACHE`, found by the source's quick fingerprint and then its checksum."""

    def __init__(self, job: Job, output: Output) -> None:
        self._job, self._output = job, output
        self._is_used = len(job.measured_windows) > 0 and not job.recipe.fresh
        key = job.fingerprint, job.settings["calibration"], job.measured_windows.numel(), job.recipe.seed
        self.folder = cache_home() / "measure" / digest(WORK_FORMAT.version, __version__, job.device.type, key)

    def restore(self, progress: Progress) -> None:
        work = self._output.work
        if not self._is_used or not self.folder.exists():
            return
        with suppress(OSError):
            wanted = {name: store for name, store in self._entries().items() if not work.has(name)}
            if wanted and all(store.has(name) for name, store in wanted.items()):
                for name, store in wanted.items():
                    _copy(name, store, work, may_take_space=True)
                progress.say(f"Reusing the measurement in {self.folder}.")

    def keep(self, reserved_bytes: int) -> None:
        """Copy this run's results to the cache, if that leaves `reserved_bytes` free for the run."""
        if not self._is_used:
            return
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            work, entries = self._output.work, self._entries()
            size = sum((work.folder / name).stat().st_size for name in entries)
            shares_disk = self.folder.stat().st_dev == work.folder.stat().st_dev
            has_room = shutil.disk_usage(self.folder).free > _FREE_MULTIPLE * size + shares_disk * reserved_bytes
            for name, store in entries.items():
                if not store.has(name):
                    _copy(name, work, store, has_room)

    def give_to(self, other: "SensitivityCache") -> None:
        """Copy this run's results straight to another run, if it would measure the same."""
        jobs = self._job, other._job
        if self.folder != other.folder or len({(job.costed_scheme, job.dense_group_size) for job in jobs}) > 1:
            return
        work, heir = self._output.work, other._output.work
        for name in self._entries() if len(self._job.measured_windows) else ():
            if work.has(name) and not heir.has(name):
                _copy(name, work, heir, may_take_space=True)

    def _entries(self) -> dict[str, Store]:
        """Where each result is kept. The output Hessians serve any format, and the costs only their own."""
        architecture, scheme = self._job.architecture, self._job.costed_scheme
        hessians = Store(self.folder / self._output.source_checksum())
        shared = chain(*result_names(architecture, with_costs=False, with_dense=False).values())
        entries = dict.fromkeys(shared, hessians)
        if not scheme:
            return entries
        dense = self._job.dense_group_size
        costs = Store(hessians.folder / f"{scheme.format.key}-{scheme.group_size}-dense-{dense}")
        names = chain(*result_names(architecture, with_costs=True, with_dense=bool(dense)).values())
        return dict.fromkeys(names, costs) | entries


def _copy(name: str, source: Store, target: Store, may_take_space: bool) -> None:
    paths = source.folder / name, target.folder / name
    if not clone(*paths) and not hard_link(*paths) and may_take_space:
        copy_file(*paths)
