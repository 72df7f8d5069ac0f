"""The work folder: finished steps of a run, kept inside the output folder until the result is published.

It lies inside, not beside, because an output folder is often a mount point, and publishing must be renames.
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from m3q.checkpoint.header import read_header
from m3q.checkpoint.reader import CONFIG_FILE, CPU, Checkpoint, read_tensor
from m3q.checkpoint.source import Source
from m3q.checkpoint.writer import write_shard
from m3q.configs.manifest import MANIFEST_FILE, WORK_FOLDER, Manifest
from m3q.configs.paths import user_path
from m3q.configs.progress import Progress
from m3q.configs.stored import HALF_WRITTEN, StoredFormat, sync_folder
from m3q.errors import InputError

WORK_FORMAT = StoredFormat("m3q-work", 1)
_SETTINGS, _REVISIONS, _PUBLISHING, _LOCK = "settings.json", "revisions.json", "publishing.json", "lock"


class Store:
    """Named records and tensors. Each is whole or absent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def save_record(self, name: str, content: Mapping[str, Any]) -> None:
        WORK_FORMAT.write(self.folder / name, content)

    def load_record(self, name: str) -> dict[str, Any]:
        return WORK_FORMAT.read(self.folder / name)

    def save_tensor(self, name: str, tensor: torch.Tensor) -> None:
        write_shard(self.folder / name, {"value": tensor})

    def load_tensor(self, name: str, device: torch.device = CPU) -> torch.Tensor:
        return read_tensor(read_header(self.folder / name)["value"], device)

    def discard(self, name: str) -> None:
        path = self.folder / name
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


class WorkFolder(Store):
    def __init__(self, output: Path) -> None:
        super().__init__(output / WORK_FOLDER)
        self.output = output
        self.staged = self.folder / "staged"  # the checkpoint being built
        self._just_published = False
        self._revisions: dict[str, str | None] = {}

    @classmethod
    @contextmanager
    def locked(cls, output: Path) -> Iterator["WorkFolder"]:
        work, existed = cls(output), output.exists()
        try:
            work.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(work.folder / _LOCK).acquire(blocking=False)
        except Timeout as error:
            raise InputError(f"Another m3q run is writing to {output}. Wait for it, or choose another -o.") from error
        except OSError as error:
            raise InputError(f"Cannot write to {output}: {error.strerror}. Choose another -o.") from error
        with lock:
            if work.has(_PUBLISHING):  # killed among the renames
                work._move_into_place()
                work._just_published = True
            try:
                yield work
            finally:
                if not work.has(_SETTINGS):
                    shutil.rmtree(work.folder, ignore_errors=True)
                    if not existed and not any(output.iterdir()):
                        output.rmdir()

    def locate(self, name: str) -> Source:
        """A hub id means the revision that the unfinished run here began with, whatever the hub has gained since."""
        earlier = self.load_record(_REVISIONS)["sources"] if self.has(_REVISIONS) else {}
        source = Source.locate(name, earlier.get(name))
        self._revisions[name] = source.revision
        return source

    def admit(self, settings: Mapping[str, Any], overwrite: bool, progress: Progress) -> Manifest | None:
        """Refuse a run that would harm what is here. Returns the run's result if that is here already."""
        if finished := self._finished_result(settings, overwrite):
            progress.say(f"{self.output} already holds this result. --overwrite makes it again.")
        elif difference := self._obstacle(settings, overwrite):
            progress.say(f"Discarding the unfinished run in {self.output}, as --overwrite allows: {difference}.")
        return finished

    def _finished_result(self, settings: Mapping[str, Any], overwrite: bool) -> Manifest | None:
        """The result in the output folder, if these settings made it. Anything else there is protected."""
        if not (self.output / MANIFEST_FILE).exists():
            if strangers := sorted({path.name for path in self.output.iterdir()} - {WORK_FOLDER, "lost+found"}):
                raise InputError(
                    f"{self.output} holds files that m3q did not write, such as {strangers[0]}. "
                    "Choose an empty folder with -o."
                )
            return None
        manifest = Manifest.load(self.output / MANIFEST_FILE)
        if overwrite and not (self._just_published and manifest.settings == settings):
            return None
        if difference := _difference(manifest.settings, settings):
            raise InputError(
                f"{self.output} holds a result with other settings ({difference}). "
                "Choose another -o, or replace it with --overwrite."
            )
        if absent := [name for name in manifest.files if not (self.output / name).exists()]:
            raise InputError(f"{self.output} has lost {absent[0]}. Make it again with --overwrite.")
        try:
            Checkpoint.open(self.output)
        except InputError as error:
            raise InputError(f"{self.output} is damaged: {error} Or make it again with --overwrite.") from error
        return manifest

    def earlier_settings(self) -> dict[str, Any]:
        """Those of the unfinished run that is here, if there is one."""
        return self.load_record(_SETTINGS) if self.has(_SETTINGS) else {}

    def _obstacle(self, settings: Mapping[str, Any], overwrite: bool) -> str:
        """How an unfinished run here differs from these settings. Without `overwrite`, a difference is refused."""
        difference = _difference(self.earlier_settings(), settings) if self.has(_SETTINGS) else ""
        if difference and not overwrite:
            raise InputError(
                f"{self.output} holds an unfinished run with other settings ({difference}). Repeat that "
                "command to finish it, choose another -o, or discard it with --overwrite."
            )
        return difference

    def begin(self, settings: Mapping[str, Any]) -> None:
        """Adopt the work found here if it has these settings. Work for other settings is never mixed in."""
        if self.earlier_settings() != settings:
            self._clear()
            self.save_record(_REVISIONS, {"sources": self._revisions})
            self.save_record(_SETTINGS, settings)

    def used_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*"))

    def staged_files(self) -> list[str]:
        names = (path.relative_to(self.staged).as_posix() for path in self.staged.rglob("*") if path.is_file())
        return sorted(name for name in names if not name.endswith(HALF_WRITTEN))

    def publish(self) -> None:
        """Replace what m3q wrote in the output folder before with the staged checkpoint."""
        older = self.output / MANIFEST_FILE
        files = Manifest.load(self.staged / MANIFEST_FILE).files
        stale = set(Manifest.load(older).files) - set(files) if older.exists() else set()
        self.save_record(_PUBLISHING, {"files": files, "stale": sorted(stale)})
        self._move_into_place()

    def _move_into_place(self) -> None:
        """Safe to repeat. There is no config.json from the first change until the last."""
        record = self.load_record(_PUBLISHING)
        if (self.staged / CONFIG_FILE).exists():
            (self.output / CONFIG_FILE).unlink(missing_ok=True)
            sync_folder(self.output)
            for name in record["stale"]:
                (self.output / name).unlink(missing_ok=True)
            for name in record["files"]:
                if name != CONFIG_FILE and (self.staged / name).exists():
                    (self.output / name).parent.mkdir(parents=True, exist_ok=True)
                    (self.staged / name).replace(self.output / name)
            sync_folder(self.output)
            (self.staged / CONFIG_FILE).replace(self.output / CONFIG_FILE)
            sync_folder(self.output)
        self._clear()

    def _clear(self) -> None:
        self.discard(_SETTINGS)  # first, so that a half-cleared folder is never adopted
        for path in self.folder.iterdir():
            if path.name != _LOCK:
                self.discard(path.name)


def output_folder(source: str, given: Path | None, label: str) -> Path:
    """`given`, or one in the current folder that is named after the source."""
    place = user_path(source).resolve()
    folder = user_path(given) if given else Path(f"{place.name}-{label}")
    require_outside(folder, place)
    return folder


def require_outside(output: Path, source: Path) -> None:
    if source.is_dir() and output.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{output} is the source, or inside it, and m3q never writes there. Choose another -o.")


def _difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    changed = sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
    return "; ".join(f"{key} was {before.get(key)!s:.16}, and is now {now.get(key)!s:.16}" for key in changed)
