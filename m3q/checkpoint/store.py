"""A folder of intermediate results. Each holds its own checksum, so a damaged one counts as absent and is redone."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_128

from m3q.checkpoint.checksums import Stamp, checksum_of, stamp_of
from m3q.checkpoint.header import read_header
from m3q.checkpoint.reader import CPU, read_pieces, read_tensor
from m3q.checkpoint.writer import bytes_of, write_shard
from m3q.configs.stored import StoredFormat, read_json
from m3q.errors import InputError, RunError
from m3q.formats.base import TensorSpec

WORK_FORMAT = StoredFormat("m3q-work", 2)
_CHECKSUM = "checksum"
_VERSION_1_TENSOR = "value"  # since version 2, a tensor's name is its checksum


class Store:
    """Records (`*.json`) and tensors (`*.safetensors`), by name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sound: dict[str, Stamp] = {}

    def has(self, name: str) -> bool:
        """Whether it is there and undamaged. A record from a newer m3q is refused."""
        path = self.folder / name
        if not (stamp := stamp_of(path)):
            return False
        is_sound = _is_sound_record if name.endswith(".json") else _is_sound_tensor
        if self._sound.get(name) != stamp and is_sound(path):
            self._sound[name] = stamp
        return self._sound.get(name) == stamp

    def save_record(self, name: str, content: Mapping[str, Any]) -> None:
        WORK_FORMAT.write(self.folder / name, {**content, _CHECKSUM: _record_checksum(content)})

    def load_record(self, name: str) -> dict[str, Any]:
        content = WORK_FORMAT.read(self._checked(name))
        content.pop(_CHECKSUM, None)
        return content

    def save_tensor(self, name: str, tensor: torch.Tensor) -> None:
        tensor = tensor.cpu()
        write_shard(self.folder / name, {_tensor_checksum(TensorSpec.of(tensor), [tensor]): tensor})
        self._sound[name] = stamp_of(self.folder / name)

    def load_tensor(self, name: str, device: torch.device = CPU) -> torch.Tensor:
        (tensor,) = read_header(self._checked(name)).values()
        return read_tensor(tensor, device)

    def discard(self, name: str) -> None:
        path = self.folder / name
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def _checked(self, name: str) -> Path:
        if not self.has(name):
            raise RunError(f"{self.folder / name} was damaged or removed while in use.")
        return self.folder / name


def _record_checksum(content: Mapping[str, Any]) -> str:
    return checksum_of(json.dumps(content).encode())


def _tensor_checksum(spec: TensorSpec, pieces: Iterable[torch.Tensor]) -> str:
    total = xxh3_128(str(spec).encode())
    for piece in pieces:
        total.update(bytes_of(piece).numpy().data)
    return total.hexdigest()


def _is_sound_record(path: Path) -> bool:
    try:
        found = read_json(path, WORK_FORMAT.most_values)
    except InputError:
        return False
    name, version = found.get("format"), found.get("version")
    if name != WORK_FORMAT.name or not isinstance(version, int):
        return False
    content = WORK_FORMAT.content_of(found, path)
    return version == 1 or content.pop(_CHECKSUM, None) == _record_checksum(content)


def _is_sound_tensor(path: Path) -> bool:
    with suppress(InputError, ValueError):
        ((name, tensor),) = read_header(path).items()
        return name == _VERSION_1_TENSOR or name == _tensor_checksum(tensor.spec, read_pieces(tensor))
    return False


@contextmanager
def background_writer() -> Iterator[Callable[..., None]]:
    """Yields `later(job, *arguments)`. Jobs run in order and never queue up; a failure is raised to the caller."""
    pending: list[Future[Any]] = []

    def wait() -> None:
        if pending:
            pending.pop().result()

    def later(job: Callable[..., Any], *arguments: Any) -> None:
        wait()
        pending.append(pool.submit(job, *arguments))

    with ThreadPoolExecutor(1) as pool:  # leaving it waits, so that even Ctrl-C keeps a finished layer
        yield later
        wait()


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor to the host, so that it can be written while the original changes."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor)
