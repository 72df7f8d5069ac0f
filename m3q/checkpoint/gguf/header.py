"""The header of one GGUF file. Files are untrusted, so every claim is checked against the file.

The `gguf` package's own reader maps the whole file and believes its counts, so it can neither keep to the limits nor
read from the hub.
"""

import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from m3q.checkpoint.header import StoredTensor, require_plain_name
from m3q.configs.stored import MAX_JSON_BYTES, MAX_JSON_VALUES, require_fetched
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.formats.base import Shape, TensorSpec
from m3q.formats.table import GGML_FORMATS

MAGIC = b"GGUF"
FETCH_AGAIN = "Download it again."
_VERSIONS = (2, 3)
_FIRST_BYTES = 1 << 18  # enough unless the file holds the tokenizer
_MAX_RANK, _MAX_SIZE = 4, 2**40
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # struct's codes
_PLAIN_KINDS = ("F32", "F16", "BF16")
_FORK_KINDS = range(97, 400)  # ik_llama.cpp numbers its own types here

Head = Callable[[int], tuple[bytes, int]]  # up to so many of a file's first bytes, and its size


class Tensor(NamedTuple):
    shape: Shape  # once decoded, in torch's order
    suffix: str  # its format's
    stored: StoredTensor


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def local_head(path: Path, count: int) -> tuple[bytes, int]:
    if not path.is_file():
        raise InputError(f"{path} is missing. Download every part of a split GGUF file into one folder.")
    with path.open("rb") as file:
        return file.read(count), path.stat().st_size


def read_headers(parts: Iterable[tuple[Path, Head]]) -> list[Header]:
    """The limits hold for all of a model's parts together."""
    headers, values, size = [], 0, 0
    for path, head in parts:
        cursor = _Cursor(path, head, values, MAX_JSON_BYTES - size)
        headers.append(_read_header(cursor))
        values, size = cursor.values, size + cursor.place
    return headers


def _read_header(cursor: "_Cursor") -> Header:
    path = cursor.path
    require_fetched(cursor.data, path)
    if not cursor.data.startswith(MAGIC):
        raise InputError(f"{path} is damaged, or is not a GGUF file. {FETCH_AGAIN}")
    _, version, tensor_count, key_count = cursor.unpack("4sIQQ")
    if version not in _VERSIONS:
        raise InputError(f"{path} has GGUF version {version}, and m3q reads versions 2 and 3, little-endian.")
    cursor.count(8 * tensor_count + key_count)

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := cursor.name()) in metadata:
            raise cursor.damaged(f"it has {key} twice")
        metadata[key] = cursor.value()
    entries = [cursor.entry() for _ in range(tensor_count)]
    return Header(path, metadata, _placed(entries, metadata.get("general.alignment", 32), cursor))


class _Entry(NamedTuple):
    name: str
    shape: Shape
    kind: int
    offset: int  # from the start of the data


class _Cursor:
    """Reads more of the file as the header turns out to need it: nothing says how long that is."""

    def __init__(self, path: Path, head: Head, values: int, most_bytes: int) -> None:
        self.path, self.place, self.values = path, 0, values
        self._head, self._most_bytes = head, most_bytes
        self.data, self.file_size = head(_FIRST_BYTES)

    def damaged(self, fault: str) -> InputError:
        return InputError(f"The header of {self.path} is damaged: {fault}. {FETCH_AGAIN}")

    def count(self, values: int) -> None:
        self.values += values
        if self.values > MAX_JSON_VALUES:
            raise self.damaged(f"it claims more than the limit of {MAX_JSON_VALUES:,} values")

    def take(self, size: int) -> bytes:
        start, self.place = self.place, self.place + size
        if self.place > len(self.data):
            if self.place > self.file_size:
                raise InputError(f"{self.path} is cut short, or its header is damaged. {FETCH_AGAIN}")
            if self.place > self._most_bytes:
                raise self.damaged(f"it is larger than the limit of {MAX_JSON_BYTES:,} bytes")
            self.data, self.file_size = self._head(min(8 * self.place, self._most_bytes))
        return self.data[start : self.place]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def name(self) -> str:
        require_plain_name(name := self.text(), self.path)
        return name

    def value(self) -> Any:
        (kind,) = self.unpack("I")
        if kind != _ARRAY:
            return self._members(kind, 1)[0]
        kind, length = self.unpack("IQ")
        self.count(length)
        return self._members(kind, length)

    def _members(self, kind: int, length: int) -> list[Any]:
        if kind == _STRING:
            return [self.text() for _ in range(length)]
        if kind not in _NUMBERS:  # llama.cpp refuses an array of arrays too
            raise self.damaged(f"it has a value of type {kind}")
        return list(self.unpack(f"{length}{_NUMBERS[kind]}"))

    def entry(self) -> _Entry:
        name, (rank,) = self.name(), self.unpack("I")
        if not 0 < rank <= _MAX_RANK:
            raise self.damaged(f"{name} has {rank} dimensions")
        *sizes, kind, offset = self.unpack(f"{rank}QIQ")
        if not 0 < math.prod(sizes) < _MAX_SIZE:
            raise self.damaged(f"{name} has the sizes {sizes}")
        return _Entry(name, tuple(reversed(sizes)), kind, offset)


def _placed(entries: list[_Entry], alignment: Any, cursor: _Cursor) -> dict[str, Tensor]:
    """As llama.cpp demands, each tensor must begin at the first aligned byte after the one before."""
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged("its alignment is not a power of two")

    def aligned(place: int) -> int:
        return -(-place // alignment) * alignment

    tensors: dict[str, Tensor] = {}
    end, path, size = cursor.place, cursor.path, cursor.file_size
    for entry in entries:
        suffix, spec = _stored_as(entry, cursor)
        if entry.name in tensors:
            raise cursor.damaged(f"it has {entry.name} twice")
        if aligned(cursor.place) + entry.offset != aligned(end):
            raise cursor.damaged(f"{entry.name} does not begin where the tensor before it ends")
        tensors[entry.name] = Tensor(entry.shape, suffix, StoredTensor(spec, path, aligned(end)))
        end = aligned(end) + spec.nbytes
    if end > size:
        raise InputError(f"{path} is cut short ({size_text(size)} of {size_text(end)}). {FETCH_AGAIN}")
    if aligned(end) < size:
        raise InputError(f"{path} has {size - end:,} bytes that belong to no tensor. {FETCH_AGAIN}")
    return tensors


def _stored_as(entry: _Entry, cursor: _Cursor) -> tuple[str, TensorSpec]:
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(entry.kind).name
    except ValueError:
        kind = f"number {entry.kind}" + (", probably one of ik_llama.cpp's" if entry.kind in _FORK_KINDS else "")
    if kind in _PLAIN_KINDS:
        return "weight", TensorSpec(kind, entry.shape)
    if not (format := GGML_FORMATS.get(kind)):
        raise InputError(
            f"{entry.name} in {cursor.path} has the GGUF type {kind}, which m3q does not read. "
            f"It reads {', '.join([*_PLAIN_KINDS, *GGML_FORMATS])}."
        )
    if entry.shape[-1] % format.block(scheme := format.scheme())[1]:
        raise cursor.damaged(f"the rows of {entry.name} are not whole blocks of {kind}")
    return next(iter(scheme.layout(entry.shape).items()))
