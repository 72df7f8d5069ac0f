"""Lazy reading: opening a checkpoint reads headers only, and each tensor is read when it is asked for."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from m3q.checkpoint.header import StoredTensor, read_header
from m3q.configs.stored import read_json
from m3q.errors import InputError
from m3q.formats.spec import DTYPES, TensorSpec

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
CPU = torch.device("cpu")

STAGING_BYTES = 64 << 20
_PIECE_ELEMENTS = 1 << 20  # small enough to stay in the cache between reading and writing
_FINGERPRINT_BYTES = 1024
_FINGERPRINT_FILES = ("tokenizer*", "chat_template*", "generation_config.json")

HeaderReader = Callable[[Path], Mapping[str, StoredTensor]]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    tensors: Mapping[str, StoredTensor]

    @classmethod
    def open(cls, folder: Path, header_of: HeaderReader = read_header) -> "Checkpoint":
        return cls(folder, read_config(folder), _read_headers(folder, header_of))

    @property
    def total_bytes(self) -> int:
        return sum(tensor.spec.nbytes for tensor in self.tensors.values())

    @property
    def specs(self) -> dict[str, TensorSpec]:
        return {name: tensor.spec for name, tensor in self.tensors.items()}

    def read(self, name: str, device: torch.device = CPU, *, index: int | None = None) -> torch.Tensor:
        """One tensor, or only its slice at `index` of the first dimension."""
        return read_tensor(self.tensors[name], device, index)

    def expect(self, names: Sequence[str]) -> None:
        """These tensors are the next to be read. Only a checkpoint that is far away can use the hint."""

    def fingerprint(self) -> str:
        """Tells checkpoints apart, wherever they lie, from the config, the tokenizer and the start of every tensor."""
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        by_place = sorted(self.tensors.items(), key=lambda item: (item[1].shard, item[1].offset))
        for shard, tensors in groupby(by_place, key=lambda item: item[1].shard):
            with shard.open("rb", buffering=0) as file:
                for name, tensor in tensors:
                    file.seek(tensor.offset)
                    digest.update(f"{name} {tensor.spec}".encode())
                    digest.update(file.read(min(tensor.spec.nbytes, _FINGERPRINT_BYTES)))
        for path in sorted(path for pattern in _FINGERPRINT_FILES for path in self.folder.glob(pattern)):
            digest.update(path.read_bytes() if path.is_file() else b"")
        return digest.hexdigest()


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG_FILE).is_file():
        raise InputError(
            f"{folder} has no {CONFIG_FILE}, so it is not a checkpoint, or not a finished one. "
            "Give the folder that holds the model's config and its .safetensors files."
        )
    return read_json(folder / CONFIG_FILE)


def read_tensor(tensor: StoredTensor, device: torch.device = CPU, index: int | None = None) -> torch.Tensor:
    # Plain reads, because mapped pages count as the process's memory and fault in slowly.
    if index is not None:
        tensor = tensor.part(index * math.prod(tensor.spec.shape[1:]), tensor.spec.shape[1:])
    data = torch.empty(tensor.spec.nbytes, dtype=torch.uint8, device=device)
    with tensor.opened() as file:
        for piece in data.split(STAGING_BYTES):
            host = torch.empty(len(piece), dtype=torch.uint8, pin_memory=True) if piece.is_cuda else piece
            if file.readinto(host.numpy().data) != len(piece):
                raise InputError(f"{tensor.shard} was cut short while in use. Restore it and run again.")
            if piece.is_cuda:
                piece.copy_(host, non_blocking=True)
    return data.view(DTYPES[tensor.spec.dtype]).view(tensor.spec.shape)


def read_pieces(tensor: StoredTensor) -> Iterator[torch.Tensor]:
    """The flattened tensor, a few megabytes at a time."""
    count = math.prod(tensor.spec.shape)
    for start in range(0, count, _PIECE_ELEMENTS):
        yield read_tensor(tensor.part(start, (min(_PIECE_ELEMENTS, count - start),)))


def are_equal(narrower: StoredTensor, other: StoredTensor) -> bool:
    """Whether the first tensor is the second, at the first's precision."""
    pairs = zip(read_pieces(narrower), read_pieces(other), strict=True)
    return narrower.spec.shape == other.spec.shape and all(
        torch.equal(first.view(torch.uint8), second.to(first.dtype).view(torch.uint8)) for first, second in pairs
    )


def read_index(folder: Path) -> dict[str, str]:
    """Each tensor's shard."""
    index = folder / INDEX_FILE
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise InputError(f"{index} has no usable weight_map. Download it again.")
    for shard in sorted(set(shard_of.values())):
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise InputError(f"{index} points outside its folder, to {shard}. Do not trust this checkpoint.")
    return shard_of


def _read_headers(folder: Path, header_of: HeaderReader) -> dict[str, StoredTensor]:
    # Only what the index names belongs to the model: M3.1-Flash keeps a draft model's shards in a subfolder.
    if (folder / INDEX_FILE).exists():
        return _read_indexed(folder, header_of)
    if header_of is not read_header or (folder / SINGLE_SHARD).exists():
        return dict(header_of(folder / SINGLE_SHARD))
    raise InputError(
        f"{folder} has neither {INDEX_FILE} nor {SINGLE_SHARD}. Download the model's safetensors files; "
        "m3q does not load pickled weights (.bin, .pt)."
    )


def _read_indexed(folder: Path, header_of: HeaderReader) -> dict[str, StoredTensor]:
    index, shard_of = folder / INDEX_FILE, read_index(folder)
    tensors: dict[str, StoredTensor] = {}
    for shard in sorted(set(shard_of.values())):
        for name, tensor in header_of(folder / shard).items():
            if shard_of.get(name) != shard:
                raise InputError(f"{shard} holds {name}, but {index} does not say so. Download both again.")
            tensors[name] = tensor
    if absent := min(shard_of.keys() - tensors.keys(), default=None):
        raise InputError(f"{index} lists {absent}, but {shard_of[absent]} lacks it. Download both again.")
    return tensors
