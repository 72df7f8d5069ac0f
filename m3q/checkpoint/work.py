"""The work folder: finished steps of a run, kept inside the output folder until the result is published.

It lies inside, not beside, because an output folder is often a mount point, and publishing must be renames.
"""

import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from m3q.checkpoint.checksums import InputFiles, Stamp, checksum_of, read_checksum, stamp_of
from m3q.checkpoint.ownership import changed_files, set_aside, users_files
from m3q.checkpoint.reader import CONFIG_FILE, Checkpoint
from m3q.checkpoint.side_files import SideFiles
from m3q.checkpoint.source import Source
from m3q.checkpoint.store import Store
from m3q.checkpoint.writer import Shard, copy_file
from m3q.configs.manifest import MANIFEST_FILE, PLAN_FILE, WORK_FOLDER, Manifest
from m3q.configs.progress import Progress
from m3q.configs.stored import digest, read_json, replacing, sync_folder
from m3q.errors import InputError, RunError

_SETTINGS, _REVISIONS, _INPUTS, _PUBLISHING = "settings.json", "revisions.json", "inputs.json", "publishing.json"
_LOCK, _CHECKSUMS, _MIGRATED = "lock", "checksums", "from-version-1"


@dataclass(frozen=True)
class Identity:
    """The settings and inputs of a run, which must be equal for it to resume."""

    settings: Mapping[str, Any]  # with the inputs, these decide the tensors
    inputs: InputFiles
    side_files: SideFiles | None = None  # None if a revision on the hub stands for them
    serving: Mapping[str, Any] | None = None

    def checksum(self) -> str:
        """The checksum of all inputs. It waits until they are hashed."""
        return digest(self.inputs.checksums(), self.side_files and self.side_files.current().checksums())


class WorkFolder(Store):
    def __init__(self, output: Path) -> None:
        super().__init__(output / WORK_FOLDER)
        self.output = output
        self.staged = self.folder / "staged"  # the checkpoint being built
        self.inputs = InputFiles({})
        self._kept_state, self._keeping = self.inputs.state(), threading.Lock()
        self._just_published = False
        self._revisions: dict[str, str | None] = {}
        self._staged: dict[str, tuple[Stamp, str]] = {}  # what this process wrote or checked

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
            if (work.folder / _PUBLISHING).exists():
                work._recover_publishing()
            try:
                yield work
            finally:
                if not work._is_begun():
                    shutil.rmtree(work.folder, ignore_errors=True)
                    if not existed and not any(output.iterdir()):
                        output.rmdir()

    def locate(self, name: str, revision: str | None = None) -> Source:
        """Resolve the source. A hub id is pinned to the revision of an unfinished run here, or else to `revision`."""
        earlier = self.load_record(_REVISIONS)["sources"] if self.has(_REVISIONS) else {}
        source = Source.locate(name, earlier.get(name) or revision)
        self._revisions[name] = source.revision
        return source

    def earlier_settings(self) -> dict[str, Any]:
        """Return the settings of the unfinished run in this folder, if there is one."""
        return self.load_record(_SETTINGS) if self.has(_SETTINGS) else {}

    def began_in_version_1(self) -> bool:
        """Whether the unfinished run here was started by a release that had other defaults."""
        return self._is_version_1() or (self.folder / _MIGRATED).exists()

    def check_resume(self, run: Identity, overwrite: bool, progress: Progress) -> Manifest | None:
        """Refuse a run that would harm what is here. Returns the run's result if that is here already."""
        if finished := self._finished_result(run, overwrite):
            progress.say(f"{self.output} already holds this result. --overwrite makes it again.")
        elif difference := self._unfinished_difference(run):
            if not overwrite:
                raise InputError(
                    f"{self.output} holds an unfinished run with other settings or files ({difference}). Repeat that "
                    "command, on those files, to finish it; choose another -o; or discard it with --overwrite."
                )
            progress.say(f"Discarding the unfinished run in {self.output}, as --overwrite allows: {difference}.")
        return finished

    def can_resume(self, run: Identity) -> bool:
        return self._is_begun() and not self._unfinished_difference(run)

    def agrees_with(self, run: Identity) -> bool:
        """Whether the unfinished run here has the inputs of `run`, and those of its settings that are known so far."""
        return self.can_resume(replace(run, settings={**self.earlier_settings(), **run.settings}))

    def begin(self, run: Identity) -> None:
        """Adopt the work found here if it is this run's. Work for other settings or files is never mixed in."""
        if not self.can_resume(run):
            self._clear()
        elif self._is_version_1():
            self._migrate_version_1()
        self.inputs = run.inputs
        self.save_record(_REVISIONS, {"sources": self._revisions})
        self._keep_inputs()
        self._marker(run).touch()
        self.save_record(_SETTINGS, run.settings)

    def confirm_inputs(self) -> dict[str, str | None]:
        """Wait for the inputs' checksums and keep them, so that the run can go on from a copy of its source."""
        found = self.inputs.checksums()
        self._keep_inputs()
        return found

    def save_record(self, name: str, content: Mapping[str, Any]) -> None:
        self._keep_inputs()
        super().save_record(name, content)

    def save_tensor(self, name: str, tensor: torch.Tensor) -> None:
        self._keep_inputs()
        super().save_tensor(name, tensor)

    def stage(self, name: str, content: bytes | Path, *, resumable: bool = False) -> None:
        """Add a file to the checkpoint: these bytes, or a copy. Unless it is resumable, every run stages it anew."""
        if isinstance(content, Path):
            checksum = copy_file(content, self.staged / name)
        else:
            with replacing(self.staged / name) as file:
                file.write(content)
            checksum = checksum_of(content)
        self.note_staged(name, checksum, resumable=resumable)

    def stage_shard(self, shard: Shard, tuned: Mapping[str, torch.Tensor]) -> None:
        self.note_staged(shard.name, shard.write(self.staged, tuned), resumable=True)

    def stage_side_files(self, side_files: SideFiles) -> None:
        checksums = side_files.checksums()
        for name, content in side_files.contents().items():
            if not self._is_staged(name, checksums[name]):
                self.stage(name, content)

    def note_staged(self, name: str, checksum: str, *, resumable: bool) -> None:
        if resumable:
            self.save_record(f"{_CHECKSUMS}/{name}.json", {"file": checksum})
        self._staged[name] = stamp_of(self.staged / name), checksum

    def has_staged(self, name: str) -> bool:
        """Whether a resumable file is there, with the bytes that were written."""
        record = f"{_CHECKSUMS}/{name}.json"
        return self.has(record) and self._is_staged(name, self.load_record(record)["file"])

    def has_shard(self, shard: Shard) -> bool:
        return shard.is_in(self.staged) and self.has_staged(shard.name)

    def keep_staged(self, names: list[str]) -> dict[str, str]:
        """Remove all other staged files, such as a side file that the source has lost. Returns the checksums."""
        for path in [path for path in self.staged.rglob("*") if path.is_file()]:
            if path.relative_to(self.staged).as_posix() not in names:
                path.unlink()
        for name in names:
            if name not in self._staged or not self._is_staged(name, self._staged[name][1]):
                raise RunError(f"{self.staged / name} was damaged or removed while in use.")
        return {name: self._staged[name][1] for name in sorted(names)}

    def used_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*"))

    def publish(self, manifest: Manifest, progress: Progress) -> None:
        """Replace what m3q wrote in the output folder before with the staged files that the manifest lists."""
        self.stage(MANIFEST_FILE, manifest.encode())
        checksums, older = self.keep_staged(manifest.files), Manifest.of(self.output)
        for name, kept in set_aside(self.output, users_files(self.output, checksums)).items():
            progress.say(f"{self.output / name} may hold your changes, so it is kept as {kept}.")
        stale = sorted(set(older.files if older else ()) - checksums.keys())
        self.save_record(_PUBLISHING, {"files": manifest.files, "stale": stale, "checksums": checksums})
        self._move_into_place()

    def _keep_inputs(self) -> None:
        """Stop if an input has changed, and store the checksums that have come since the last step."""
        with self._keeping:
            self.inputs.require_unchanged()
            if (state := self.inputs.state()) != self._kept_state:
                super().save_record(_INPUTS, {"files": state})
                self._kept_state = state

    def _is_begun(self) -> bool:
        return (self.folder / _SETTINGS).exists()

    def _is_version_1(self) -> bool:
        return self.has(_SETTINGS) and read_json(self.folder / _SETTINGS)["version"] == 1

    def _marker(self, run: Identity) -> Path:
        """An empty file whose name stands for the settings, should their record be damaged."""
        return self.folder / f"run-{digest(sorted(run.settings.items()))}"

    def _is_staged(self, name: str, checksum: str | None) -> bool:
        stamp = stamp_of(self.staged / name)
        if checksum and self._staged.get(name) != (stamp, checksum) and read_checksum(self.staged / name) == checksum:
            self._staged[name] = stamp, checksum
        return self._staged.get(name) == (stamp, checksum)

    def _finished_result(self, run: Identity, overwrite: bool) -> Manifest | None:
        """The result in the output folder, if this run made it. Anything else there is protected."""
        if not (manifest := Manifest.of(self.output)):
            strangers = sorted({path.name for path in self.output.iterdir()} - {WORK_FOLDER, "lost+found"})
            if strangers and not self._is_begun():  # a file that joins an unfinished run must not block it
                raise InputError(
                    f"{self.output} holds files that m3q did not write, such as {strangers[0]}. "
                    "Choose an empty folder with -o."
                )
            return None
        if overwrite and not self._just_published:
            return None
        if not (fault := self._result_fault(manifest, run)):
            return manifest
        if overwrite:
            return None
        raise InputError(f"{self.output} {fault} Choose another -o, or make it again with --overwrite.")

    def _result_fault(self, manifest: Manifest, run: Identity) -> str:
        if difference := _difference(manifest.settings, run.settings):
            return f"holds a result with other settings ({difference})."
        if absent := [name for name in manifest.files if not (self.output / name).exists()]:
            return f"has lost {absent[0]}."
        try:
            Checkpoint.open(self.output)
        except InputError as error:
            return f"is damaged: {error}"
        if not manifest.checksums:  # version 1 recorded no more
            return ""
        if difference := _difference(manifest.serving or {}, run.serving or {}):
            return f"holds a result for another budget ({difference})."
        if manifest.input_checksum != run.checksum():
            return "holds a result from files that have changed since."
        changed = [name for name in changed_files(self.output, manifest) if not name.endswith(".md")]
        return f"has changed since it was written, in {changed[0]}." if changed else ""

    def _unfinished_difference(self, run: Identity) -> str:
        """How an unfinished run here differs from this one."""
        if not self._is_begun():
            return ""
        if self.has(_SETTINGS):
            if difference := _difference(self.earlier_settings(), run.settings):
                return difference
        elif not self._marker(run).exists():
            return f"its {_SETTINGS} is damaged"
        changed = run.inputs.changed_since(self.load_record(_INPUTS)["files"]) if self.has(_INPUTS) else []
        return f"{changed[0]} has changed since" if changed else ""

    def _migrate_version_1(self) -> None:
        """Adopt a work folder of version 1. It kept no checksums, so its shards are taken as they are."""
        (self.folder / _MIGRATED).touch()
        with suppress(InputError):  # a plan that is absent or damaged is solved again
            read_json(self.folder / PLAN_FILE)
            self.stage(PLAN_FILE, self.folder / PLAN_FILE, resumable=True)
        for path in self.staged.glob("*.safetensors"):
            if path.stat().st_nlink == 1:  # it linked shards to the source's unasked
                self.note_staged(path.name, str(read_checksum(path)), resumable=True)

    def _recover_publishing(self) -> None:
        """Finish the renames of a killed run or, if a file has been damaged since, undo them."""
        record = self.load_record(_PUBLISHING) if self.has(_PUBLISHING) else {}

        def is_sound(name: str, checksum: str) -> bool:
            return read_checksum((self.staged if (self.staged / name).exists() else self.output) / name) == checksum

        if not (self.staged / CONFIG_FILE).exists() and (self.output / CONFIG_FILE).exists():
            self._clear()
        elif record and all(is_sound(*pair) for pair in record.get("checksums", {}).items()):
            self._move_into_place()
        else:
            self._undo_publishing(record.get("files"))
        self._just_published = not self._is_begun()

    def _undo_publishing(self, names: list[str] | None) -> None:
        """The run then goes on like any other, and makes again what is damaged."""
        manifest = None if names else Manifest.of(self.staged) or Manifest.of(self.output)
        for name in names or (manifest.files if manifest else ()):
            if (self.output / name).exists() and not (self.staged / name).exists():
                (self.output / name).replace(self.staged / name)
                _remove_empty_folders(self.output, name)
        self.discard(_PUBLISHING)

    def _move_into_place(self) -> None:
        """Safe to repeat. There is no config.json from the first change until the last."""
        record = self.load_record(_PUBLISHING)
        (self.output / CONFIG_FILE).unlink(missing_ok=True)
        sync_folder(self.output)
        for name in record["stale"]:
            (self.output / name).unlink(missing_ok=True)
            _remove_empty_folders(self.output, name)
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


def _remove_empty_folders(home: Path, name: str) -> None:
    for folder in (home / parent for parent in Path(name).parents[:-1]):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


def _difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    changed = sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
    return "; ".join(f"{key} was {before.get(key)!s:.16}, and is now {now.get(key)!s:.16}" for key in changed)
