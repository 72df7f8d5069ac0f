"""The header of one safetensors shard. Shards are untrusted, so every claim is checked against the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any

from m3q.configs.stored import LFS_POINTER, MAX_JSON_BYTES, parse_json, require_fetched
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.formats.base import DTYPES, Shape, TensorSpec

MAX_NAME_CHARS = 255
_MAX_RANK, _MAX_SIZE = 8, 2**40
_FETCH_AGAIN = "Download it again; finished layers are kept."


@dataclass(frozen=True, slots=True)
class StoredTensor:
    spec: TensorSpec
    shard: Path
    offset: int

    def part(self, first_element: int, shape: Shape) -> "StoredTensor":
        """Return a run of this tensor's elements, as a tensor of its own."""
        start = self.offset + first_element * DTYPES[self.spec.dtype].itemsize
        return replace(self, spec=TensorSpec(self.spec.dtype, shape), offset=start)

    @contextmanager
    def opened(self) -> Iterator[BufferedReader]:
        """Open the shard at the tensor's first byte."""
        with self.shard.open("rb") as file:
            file.seek(self.offset)
            yield file


def read_header(shard: Path) -> dict[str, StoredTensor]:
    if not shard.is_file():
        raise InputError(f"{shard} is missing. {_FETCH_AGAIN}")
    file_size = shard.stat().st_size
    with shard.open("rb") as file:
        require_fetched(start := file.read(len(LFS_POINTER)), shard)
        header_size = int.from_bytes(start[:8], "little")
        if 8 + header_size > file_size:
            raise InputError(f"{shard} is cut short, or is not a safetensors file. {_FETCH_AGAIN}")
        if header_size > MAX_JSON_BYTES:
            raise InputError(
                f"The header of {shard} is larger than the limit of {MAX_JSON_BYTES:,} bytes. {_FETCH_AGAIN}"
            )
        file.seek(8)
        return parse_header(file.read(header_size), shard, file_size)


def parse_header(text: bytes, shard: Path, file_size: int) -> dict[str, StoredTensor]:
    header, header_size = parse_json(text, f"The header of {shard}"), len(text)
    header.pop("__metadata__", None)

    tensors = {name: _parse_entry(shard, name, entry, 8 + header_size) for name, entry in header.items()}
    end, held = 8 + header_size, 8 + header_size
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].spec.nbytes)):
        if tensor.offset < end:
            raise InputError(f"{name} overlaps another tensor in {shard}. {_FETCH_AGAIN}")
        end, held = tensor.offset + (size := tensor.spec.nbytes), held + size
    if end > file_size:
        raise InputError(f"{shard} is cut short ({size_text(file_size)} of {size_text(end)}). {_FETCH_AGAIN}")
    if held < file_size:  # safetensors refuses this, and a shard that `convert` links would carry them along
        raise InputError(f"{shard} has {file_size - held:,} bytes that belong to no tensor. {_FETCH_AGAIN}")
    return tensors


def require_plain_name(name: str, holder: Path) -> None:
    """Names are printed, and a line break in one could pass for a line of m3q's own."""
    if len(name) > MAX_NAME_CHARS or not name.isprintable():
        raise InputError(
            f"{holder} has the name {name[:80]!a}, which holds control characters or is longer than the limit of "
            f"{MAX_NAME_CHARS}. Do not trust this checkpoint."
        )


def _parse_entry(shard: Path, name: str, entry: Any, data_start: int) -> StoredTensor:
    require_plain_name(name, shard)
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            if dtype not in DTYPES:
                raise InputError(f"{name} in {shard} has the type {dtype[:40]!a}, which m3q does not read.")
            spec = TensorSpec(dtype, tuple(shape))
            is_shape = len(shape) <= _MAX_RANK and all(type(size) is int and 0 <= size < _MAX_SIZE for size in shape)
            if is_shape and end - begin == spec.nbytes:
                return StoredTensor(spec, shard, data_start + begin)
    raise InputError(f"{name} has a damaged entry in the header of {shard}. {_FETCH_AGAIN}")
