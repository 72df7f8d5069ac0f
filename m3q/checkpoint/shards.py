"""The shards of an output, announced in full before any is written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from m3q.checkpoint.header import StoredTensor, read_header
from m3q.checkpoint.writer import shard_name, stream_shard
from m3q.errors import InputError
from m3q.formats.spec import TensorSpec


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


def shards_by_layer(entries: Mapping[int | None, Mapping[str, Entry]], layers: int) -> dict[int | None, Shard]:
    """The first shard holds what lies outside the layers; then each layer has its own."""
    places = enumerate((None, *range(layers)))
    return {layer: Shard(shard_name(position, layers + 1), entries[layer]) for position, layer in places}
