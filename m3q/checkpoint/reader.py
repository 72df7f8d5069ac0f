"""Lazy reading: opening a checkpoint reads headers only, and each tensor is read when it is asked for."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from m3q.checkpoint.header import StoredTensor, read_header, require_plain_name
from m3q.configs.stored import LFS_POINTER, read_json, require_fetched, require_small
from m3q.errors import InputError
from m3q.formats.base import DTYPES, TensorSpec

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
CPU = torch.device("cpu")

MAX_TENSORS = 1_000_000  # M2 has 96,103
STAGING_BYTES = 64 << 20
_PIECE_ELEMENTS = 1 << 20  # small enough to stay in the cache between reading and writing
_FINGERPRINT_BYTES = 1024
_FINGERPRINT_FILES = ("tokenizer*", "chat_template*", "generation_config.json")
# What m3q, transformers or vLLM reads beside the shards.
_DESCRIPTIONS = re.compile(
    r"(tokenizer|chat_template|vocab|merges|m3q-).*|.*(config|tokens|_map|\.safetensors\.index)\.json"
)
_BLOB = re.compile(r".*/blobs/([0-9a-f]{2}/)?[0-9a-f]{40,64}")

HeaderReader = Callable[[Path], Mapping[str, StoredTensor]]
Restore = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    tensors: Mapping[str, StoredTensor]
    restore: Mapping[str, Restore] = field(default_factory=dict, kw_only=True)  # undoes a conversion to GGUF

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
        tensor = read_tensor(self.tensors[name], device, index)
        return self.restore[name](tensor) if name in self.restore else tensor

    def expect(self, names: Sequence[str]) -> None:
        """Hint that these tensors are read next, so that a checkpoint on the hub can prefetch them."""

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
    # Every command starts here, so these faults show before any long work.
    for path in sorted(folder.iterdir()):
        if _DESCRIPTIONS.fullmatch(path.name) and path.is_file():
            require_content(require_small(_require_own(path, folder)))
    config = read_json(folder / CONFIG_FILE)
    _require_inert(config)
    return config


def is_own(path: Path, folder: Path) -> bool:
    """Whether the path stays inside the checkpoint. A link out of it could put a private file in an output."""
    real, home = Path(os.path.realpath(path)), Path(os.path.realpath(folder))
    if real.is_relative_to(home):  # .git/config may hold a token
        return real == home / path.relative_to(folder) or not any(
            p.startswith(".") for p in real.relative_to(home).parts
        )
    # The hub's cache links to blobs. They are named by their hashes, so no stranger can guess at one.
    is_in_snapshot = any(part.name == "snapshots" and real.parent == part.with_name("blobs") for part in home.parents)
    return is_in_snapshot or bool(_BLOB.fullmatch(real.as_posix()))


def require_content(path: Path) -> None:
    with path.open("rb") as file:
        require_fetched(file.read(len(LFS_POINTER)), path)


def _require_own(path: Path, folder: Path) -> Path:
    if not is_own(path, folder):
        raise InputError(
            f"{path} is a link that points outside its folder, to {os.path.realpath(path)!r}. "
            "If you made that link, put the file itself or a hard link (`ln -L`) in its place."
        )
    return path


def _require_inert(value: Any, key: str = "") -> None:
    # transformers downloads and imports an `attn_implementation` of the form owner/name, and asks nobody.
    if "_implementation" in key and "/" in str(value):
        raise InputError(f"{CONFIG_FILE} has {key!a:.60}: {value!a:.80}, which would download and run code. Remove it.")
    if key == "quantization_config":  # its names are printed
        if r"\n" in json.dumps(value).replace(r"\\", ""):
            raise InputError(f"{CONFIG_FILE} has a name with a line break in {key}. Do not trust this checkpoint.")
    elif isinstance(value, dict):
        for name, item in value.items():
            _require_inert(item, name)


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
    """Map each tensor's name to its shard."""
    index = folder / INDEX_FILE
    shard_of = read_json(index, most_values=MAX_TENSORS).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise InputError(f"{index} has no usable weight_map. Download it again.")
    for name in shard_of:
        require_plain_name(name, index)
    for shard in sorted(set(shard_of.values())):
        require_plain_name(shard, index)
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise InputError(f"{index} points outside its folder, to {shard}. Do not trust this checkpoint.")
        _require_own(folder / shard, folder)
    return shard_of


def shard_names(folder: Path) -> list[str]:
    return sorted(set(read_index(folder).values())) if (folder / INDEX_FILE).exists() else [SINGLE_SHARD]


def _read_headers(folder: Path, header_of: HeaderReader) -> dict[str, StoredTensor]:
    # Only what the index names belongs to the model: M3.1-Flash keeps a draft model's shards in a subfolder.
    if (folder / INDEX_FILE).exists():
        return _read_indexed(folder, header_of)
    if header_of is not read_header or (folder / SINGLE_SHARD).exists():
        return dict(header_of(_require_own(folder / SINGLE_SHARD, folder)))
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


class LazyParts(Mapping[str, torch.Tensor]):
    """A weight's tensors by suffix, each read when it is first used."""

    def __init__(self, suffixes: Collection[str], read: Callable[[str], torch.Tensor]) -> None:
        self._names, self._read = suffixes, read
        self._held: dict[str, torch.Tensor] = {}

    def __getitem__(self, suffix: str) -> torch.Tensor:
        if suffix not in self._held:
            self._held[suffix] = self._read(suffix)
        return self._held[suffix]

    def __contains__(self, suffix: object) -> bool:
        return suffix in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
