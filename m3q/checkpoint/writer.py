"""Write files atomically, within the disk's space: shards a tensor at a time, copies, clones and links."""

import fcntl
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from xxhash import xxh3_128

from m3q.checkpoint.header import StoredTensor, read_header
from m3q.checkpoint.reader import INDEX_FILE, STAGING_BYTES, read_pieces
from m3q.configs.stored import replacing, sync_folder, write_json
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.formats.base import DTYPES, TensorSpec

_COPY_BYTES = 4 << 20
_FICLONE = 0x40049409  # Linux: share the blocks of another file until either changes


def shard_name(position: int, count: int) -> str:
    return f"model-{position + 1:05d}-of-{count:05d}.safetensors"


def stream_shard(
    path: Path, specs: Mapping[str, TensorSpec], fetch: Callable[[str], torch.Tensor | StoredTensor]
) -> str:
    """Write a safetensors file a tensor at a time, which the safetensors library cannot. Returns its checksum."""
    # Widest types first keeps every tensor aligned.
    names = sorted(specs, key=lambda name: (-DTYPES[specs[name].dtype].itemsize, name))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        spec, end = specs[name], offset + specs[name].nbytes
        header[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    with replacing(path) as file:
        file.write(start := len(text).to_bytes(8, "little") + text)
        flushed, checksum = 0, xxh3_128(start)
        for name in names:
            content = fetch(name)
            found = content.spec if isinstance(content, StoredTensor) else TensorSpec.of(content)
            if found != specs[name]:
                raise ValueError(f"{name} was announced as {specs[name]} but is {found}")
            for tensor in read_pieces(content) if isinstance(content, StoredTensor) else [content]:
                for piece in bytes_of(tensor).split(STAGING_BYTES):
                    file.write(data := piece.cpu().numpy().data)
                    checksum.update(data)
                flushed = _start_flush(file, flushed)
    return checksum.hexdigest()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def copy_file(original: Path, path: Path) -> str:
    """Returns the checksum of the copy."""
    checksum, flushed = xxh3_128(), 0
    with original.open("rb") as source, replacing(path) as file:
        while data := source.read(_COPY_BYTES):
            file.write(data)
            checksum.update(data)
            flushed = _start_flush(file, flushed)
    return checksum.hexdigest()


def _start_flush(file: BinaryIO, start: int) -> int:
    """Set the disk to work on what is written so far, so that the final sync has little left to wait for."""
    if file.tell() - start < STAGING_BYTES:
        return start
    with suppress(AttributeError, OSError):  # Linux only, and only a hint
        os.posix_fadvise(file.fileno(), start, file.tell() - start, os.POSIX_FADV_DONTNEED)
    return file.tell()


def write_shard(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    stream_shard(path, {name: TensorSpec.of(tensor) for name, tensor in tensors.items()}, tensors.__getitem__)


def index_of(folder: Path, shards: Sequence[str]) -> dict[str, Any]:
    """Build the safetensors index from the shards' own headers, so that the two cannot disagree."""
    tensors = {name: tensor for shard in shards for name, tensor in read_header(folder / shard).items()}
    return {
        "metadata": {"total_size": sum(tensor.spec.nbytes for tensor in tensors.values())},
        "weight_map": {name: tensors[name].shard.name for name in sorted(tensors)},
    }


def write_index(folder: Path, shards: Sequence[str]) -> None:
    write_json(folder / INDEX_FILE, index_of(folder, shards))


@dataclass(frozen=True, slots=True)
class Entry:
    spec: TensorSpec
    # Bytes to copy, or a way to compute the tensor. None leaves it to the tuner.
    content: StoredTensor | Callable[[], torch.Tensor] | None = None

    @classmethod
    def copy_of(cls, tensor: StoredTensor) -> "Entry":
        return cls(tensor.spec, tensor)


@dataclass(frozen=True)
class Shard:
    name: str
    entries: Mapping[str, Entry]

    @property
    def specs(self) -> dict[str, TensorSpec]:
        return {name: entry.spec for name, entry in self.entries.items()}

    @property
    def nbytes(self) -> int:
        return sum(entry.spec.nbytes for entry in self.entries.values())

    @property
    def sources(self) -> set[Path]:
        """The files that it copies bytes from."""
        return {entry.content.shard for entry in self.entries.values() if isinstance(entry.content, StoredTensor)}

    def is_in(self, folder: Path) -> bool:
        """Whether the file is there, whole, and has these tensors."""
        try:
            return {name: tensor.spec for name, tensor in read_header(folder / self.name).items()} == self.specs
        except InputError:
            return False

    def write(self, folder: Path, tuned: Mapping[str, torch.Tensor]) -> str:
        """Write the announced tensors, so that one which `tuned` lacks is an error. Returns the checksum."""

        def fetch(name: str) -> torch.Tensor | StoredTensor:
            content = self.entries[name].content
            return content() if callable(content) else content or tuned[name]

        return stream_shard(folder / self.name, self.specs, fetch)


def require_disk(wanted: Sequence[tuple[Path, int]]) -> None:
    """Refuse unless each folder has room for that many more bytes. Folders on one disk add up."""
    by_disk: Counter[int] = Counter()
    wanted = [(next(each for each in (path, *path.parents) if each.exists()), size) for path, size in wanted]
    for folder, size in wanted:
        by_disk[folder.stat().st_dev] += size
    for folder, _ in wanted:
        needed, free = by_disk[folder.stat().st_dev], shutil.disk_usage(folder).free
        if needed > free:
            raise InputError(
                f"This run needs {size_text(needed)} more on the disk of {folder}, and {size_text(free)} is free. "
                "Free some space outside the output folder, or use another disk (-o, or HF_HOME for downloads)."
            )


def clone(original: Path, twin: Path) -> bool:
    """Make a copy that shares the original's blocks until either changes. False if the file system cannot."""
    try:
        with original.open("rb") as source, replacing(twin) as copy:
            fcntl.ioctl(copy.fileno(), _FICLONE, source.fileno())
    except OSError:
        return False
    return True


def hard_link(original: Path, twin: Path) -> bool:
    """Hard-link a file. Returns False if the file system cannot."""
    try:
        twin.parent.mkdir(parents=True, exist_ok=True)
        twin.unlink(missing_ok=True)
        os.link(original.resolve(), twin)  # the hub's cache holds symbolic links
    except OSError:
        return False
    sync_folder(twin.parent)
    return True
