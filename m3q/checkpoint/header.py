"""The header of one safetensors shard. Shards are untrusted, so every claim is checked against the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any

from m3q.configs.stored import MAX_JSON_BYTES, parse_json
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.formats.spec import DTYPES, Shape, TensorSpec

_LFS_POINTER = b"version https://git-lfs"
_FETCH_AGAIN = "Download it again; finished layers are kept."


@dataclass(frozen=True, slots=True)
class StoredTensor:
    spec: TensorSpec
    shard: Path
    offset: int

    def part(self, first_element: int, shape: Shape) -> "StoredTensor":
        """A run of this tensor's elements, as a tensor of its own."""
        start = self.offset + first_element * DTYPES[self.spec.dtype].itemsize
        return replace(self, spec=TensorSpec(self.spec.dtype, shape), offset=start)

    @contextmanager
    def opened(self) -> Iterator[BufferedReader]:
        """At the tensor's first byte."""
        with self.shard.open("rb") as file:
            file.seek(self.offset)
            yield file


def read_header(shard: Path) -> dict[str, StoredTensor]:
    if not shard.is_file():
        raise InputError(f"{shard} is missing. {_FETCH_AGAIN}")
    file_size = shard.stat().st_size
    with shard.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            raise InputError(f"{shard} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
        header_size = int.from_bytes(start[:8], "little")
        if header_size > MAX_JSON_BYTES or 8 + header_size > file_size:
            raise InputError(f"{shard} is cut short, or is not a safetensors file. {_FETCH_AGAIN}")
        file.seek(8)
        return parse_header(file.read(header_size), shard, file_size)


def parse_header(text: bytes, shard: Path, file_size: int) -> dict[str, StoredTensor]:
    header, header_size = parse_json(text, f"The header of {shard}"), len(text)
    header.pop("__metadata__", None)

    tensors = {name: _parse_entry(shard, name, entry, 8 + header_size) for name, entry in header.items()}
    end = 8 + header_size
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].spec.nbytes)):
        if tensor.offset < end:
            raise InputError(f"{name} overlaps another tensor in {shard}. {_FETCH_AGAIN}")
        end = tensor.offset + tensor.spec.nbytes
    if end > file_size:
        raise InputError(f"{shard} is cut short ({size_text(file_size)} of {size_text(end)}). {_FETCH_AGAIN}")
    return tensors


def _parse_entry(shard: Path, name: str, entry: Any, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            if dtype not in DTYPES:
                raise InputError(f"{name} in {shard} has the type {dtype}, which m3q does not read.")
            spec = TensorSpec(dtype, tuple(shape))
            if all(isinstance(size, int) and size >= 0 for size in shape) and end - begin == spec.nbytes:
                return StoredTensor(spec, shard, data_start + begin)
    raise InputError(f"{name} has a damaged entry in the header of {shard}. {_FETCH_AGAIN}")
