"""JSON files that outlive a run. Each names its format and version, and is replaced atomically."""

import fcntl
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import TypeAdapter, ValidationError

from m3q.errors import InputError

MAX_JSON_BYTES = 100_000_000  # the index of MiniMax M2, the largest such file, is 10 MB
MAX_JSON_VALUES = 4_000_000  # parsed, a value takes up to 30 times its bytes
MAX_NESTING = 64
LFS_POINTER = b"version https://git-lfs"
HALF_WRITTEN = ".partial"  # ends a file's name until it is whole, so a kill can leave one behind
Content = TypeVar("Content")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all, even if the power fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + HALF_WRITTEN)
    with _opened_alone(partial) as file:
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
    sync_folder(path.parent)


@contextmanager
def _opened_alone(path: Path) -> Iterator[BinaryIO]:
    """Open a file empty, and lock it: plan files and the cache have no work folder to keep two runs apart."""
    while True:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            with suppress(OSError):  # some network disks have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            if _is_at(path, file):  # or the run that held the lock has renamed it
                file.truncate()
                yield file
                return


def _is_at(path: Path, file: BinaryIO) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_fetched(start: bytes, name: object) -> None:
    """Refuse a Git LFS pointer, given the first bytes of the file."""
    if start.startswith(LFS_POINTER):
        raise InputError(f"{name} is a Git LFS pointer, and not the file itself. Run `git lfs pull` there.")


def require_shallow(value: Any, name: str) -> None:
    """Refuse deep nesting, which the parser may survive, but not whatever copies or prints the value."""
    level = [value]
    for _ in range(MAX_NESTING):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [member for each in members for member in each if type(member) in (dict, list)]):
            return
    raise too_deep(name)


def too_deep(name: str) -> InputError:
    return InputError(f"{name} is nested deeper than the limit of {MAX_NESTING} levels. Correct it, or get it again.")


def parse_json(text: bytes, name: str, most_values: float = MAX_JSON_VALUES) -> dict[str, Any]:
    require_fetched(text, name)
    if len(text) > most_values and sum(map(text.count, (b",", b"[", b"{"))) > most_values:
        raise InputError(f"{name} holds more than the limit of {most_values:,} values. Get it again.")
    try:
        content = json.loads(text)
    except RecursionError:
        raise too_deep(name) from None
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON ({error}). Correct it, or get it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{name} must hold a JSON object. Correct it, or get it again.")
    require_shallow(content, name)
    return content


def require_small(path: Path, most_bytes: int = MAX_JSON_BYTES) -> Path:
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    if path.stat().st_size > most_bytes:
        raise InputError(f"{path} is larger than the limit of {most_bytes:,} bytes. Check that it is the right file.")
    return path


def read_json(path: Path, most_values: float = MAX_JSON_VALUES) -> dict[str, Any]:
    return parse_json(require_small(path).read_bytes(), str(path), most_values)


_adapter_for: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def validated(kind: type[Content], content: Any, path: Path, way_out: str) -> Content:
    """Read a file's parsed content as a `kind`, or refuse the file."""
    try:
        return _adapter_for(kind).validate_python(content)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ascii(".".join(map(str, fault["loc"])))[1:-1]
        raise InputError(f"{path} is damaged, in its {place:.100} ({fault['msg']}). {way_out}") from error


def digest(*parts: Any) -> str:
    """A short hash of these JSON values, to name a result that depends on them alone."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return _render(content).encode() + b"\n"


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json_bytes(content))


def _render(value: Any, indent: str = "") -> str:
    """Indented JSON with each list of numbers on one line, so that a layer's 256 bit widths stay readable."""
    inner = indent + "  "
    if isinstance(value, Mapping) and value:
        members = (f"{inner}{json.dumps(str(key))}: {_render(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(members) + f"\n{indent}}}"
    if isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value):
        return "[\n" + ",\n".join(inner + _render(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value)


@dataclass(frozen=True)
class StoredFormat:
    name: str
    version: int
    most_values: float = math.inf  # for a file that comes with a checkpoint

    def encode(self, content: Mapping[str, Any]) -> bytes:
        return json_bytes({"format": self.name, "version": self.version, **content})

    def write(self, path: Path, content: Mapping[str, Any]) -> None:
        with replacing(path) as file:
            file.write(self.encode(content))

    def read(self, path: Path) -> dict[str, Any]:
        return self.content_of(read_json(path, self.most_values), path)

    def content_of(self, content: dict[str, Any], path: Path) -> dict[str, Any]:
        """Check the format's name and version, and return the content without them."""
        name, version = content.pop("format", None), content.pop("version", None)
        if name != self.name or not isinstance(version, int):
            raise InputError(
                f'{path} is not an {self.name} file: it must have "format": "{self.name}" and '
                f'"version": {self.version}.'
            )
        if version > self.version:
            raise InputError(
                f"{path} has {self.name} version {version}, and this m3q reads up to {self.version}. Upgrade m3q."
            )
        return content
