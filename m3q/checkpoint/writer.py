"""Atomic writing of shards and their index."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from xxhash import xxh3_128

from m3q.checkpoint.header import StoredTensor, read_header
from m3q.checkpoint.reader import INDEX_FILE, STAGING_BYTES, read_pieces
from m3q.configs.stored import replacing, write_json
from m3q.formats.spec import DTYPES, TensorSpec

_COPY_BYTES = 4 << 20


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
    checksum = xxh3_128()
    with original.open("rb") as source, replacing(path) as file:
        while data := source.read(_COPY_BYTES):
            file.write(data)
            checksum.update(data)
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
    """From the shards' own headers, so that the two cannot disagree."""
    tensors = {name: tensor for shard in shards for name, tensor in read_header(folder / shard).items()}
    return {
        "metadata": {"total_size": sum(tensor.spec.nbytes for tensor in tensors.values())},
        "weight_map": {name: tensors[name].shard.name for name in sorted(tensors)},
    }


def write_index(folder: Path, shards: Sequence[str]) -> None:
    write_json(folder / INDEX_FILE, index_of(folder, shards))
