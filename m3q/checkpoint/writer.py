"""Atomic writing of shards and their index."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import torch

from m3q.checkpoint.header import StoredTensor, read_header
from m3q.checkpoint.reader import INDEX_FILE, STAGING_BYTES, read_pieces
from m3q.configs.stored import replacing, write_json
from m3q.formats.spec import DTYPES, TensorSpec


def shard_name(position: int, count: int) -> str:
    return f"model-{position + 1:05d}-of-{count:05d}.safetensors"


def stream_shard(
    path: Path, specs: Mapping[str, TensorSpec], fetch: Callable[[str], torch.Tensor | StoredTensor]
) -> None:
    """Write a safetensors file while holding one tensor at a time, which the safetensors library cannot."""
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
        file.write(len(text).to_bytes(8, "little") + text)
        flushed = 0
        for name in names:
            content = fetch(name)
            found = content.spec if isinstance(content, StoredTensor) else TensorSpec.of(content)
            if found != specs[name]:
                raise ValueError(f"{name} was announced as {specs[name]} but is {found}")
            for tensor in read_pieces(content) if isinstance(content, StoredTensor) else [content]:
                for piece in tensor.contiguous().view(-1).view(torch.uint8).split(STAGING_BYTES):
                    file.write(piece.cpu().numpy().data)
                flushed = _start_flush(file, flushed)


def _start_flush(file: BinaryIO, start: int) -> int:
    """Set the disk to work on what is written so far, so that the final sync has little left to wait for."""
    if file.tell() - start < STAGING_BYTES:
        return start
    with suppress(AttributeError, OSError):  # Linux only, and only a hint
        os.posix_fadvise(file.fileno(), start, file.tell() - start, os.POSIX_FADV_DONTNEED)
    return file.tell()


def write_shard(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    stream_shard(path, {name: TensorSpec.of(tensor) for name, tensor in tensors.items()}, tensors.__getitem__)


def write_index(folder: Path, shards: Sequence[str]) -> None:
    """Index the shards from their own headers, so that the two cannot disagree."""
    tensors = {name: tensor for shard in shards for name, tensor in read_header(folder / shard).items()}
    write_json(
        folder / INDEX_FILE,
        {
            "metadata": {"total_size": sum(tensor.spec.nbytes for tensor in tensors.values())},
            "weight_map": {name: tensors[name].shard.name for name in sorted(tensors)},
        },
    )
