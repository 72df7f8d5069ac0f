"""The leader's work folder, as every rank sees it. So the others need no access to its disk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from m3q.checkpoint.store import background_writer, snapshot
from m3q.checkpoint.work import WorkFolder
from m3q.distributed.group import ALONE, ProcessGroup

T = TypeVar("T")


class SharedStore:
    def __init__(self, work: WorkFolder | None, ranks: ProcessGroup = ALONE) -> None:
        """`work` is None on every rank but 0."""
        self._work, self._ranks = work, ranks

    @property
    def work(self) -> WorkFolder:
        assert self._work
        return self._work

    def ask(self, question: Callable[[WorkFolder], T]) -> T:
        """Call `question` with the work folder on rank 0, and broadcast the result."""
        return self._ranks.broadcast_object(lambda: question(self.work))

    def has(self, name: str) -> bool:
        return self.ask(lambda work: work.has(name))

    def load_tensor(self, name: str, device: torch.device) -> torch.Tensor:
        return self._ranks.broadcast_tensor(lambda: self.work.load_tensor(name, device), device)

    def copy_to_write(self, tensor: torch.Tensor) -> torch.Tensor:
        return snapshot(tensor) if self._work else tensor

    @contextmanager
    def writer(self) -> Iterator[Callable[..., None]]:
        """Yields `later(job, *arguments)`, which runs `job(folder, *arguments)` on the leader, in the background."""
        with background_writer() as later:
            yield lambda job, *arguments: later(job, self._work, *arguments) if self._work else None
