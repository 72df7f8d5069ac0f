"""Work through experts a group at a time, in smaller groups once the device has run out of memory."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class Groups:
    size: int
    say: Callable[[str], None]

    def map(
        self, work: Callable[[Sequence[Item]], list[Result]], items: Iterator[Item]
    ) -> Iterator[tuple[Item, Result]]:
        """`work` must be safe to repeat."""
        waiting: list[Item] = []
        while waiting := [*waiting, *islice(items, max(self.size - len(waiting), 0))]:
            if results := self._attempt(work, waiting[: self.size]):
                while results:  # each is let go as soon as the caller has it
                    yield waiting.pop(0), results.pop(0)
            else:
                gc.collect()
                torch.cuda.empty_cache()

    def _attempt(self, work: Callable[[Sequence[Item]], list[Result]], group: Sequence[Item]) -> list[Result]:
        try:
            return work(group)
        except torch.OutOfMemoryError:
            if len(group) == 1:
                raise
        self.size = len(group) // 2
        self.say(f"Out of memory with {len(group)} experts at once. Going on with {self.size}.")
        return []
