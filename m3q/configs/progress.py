"""How a run tells its caller where it is."""

from collections.abc import Iterator, Sequence
from typing import Protocol


class Progress(Protocol):
    def say(self, text: str) -> None: ...

    def track(self, title: str, steps: Sequence[int], total: int) -> Iterator[int]:
        """Yield the steps. `total` also counts those that an earlier run finished."""


class _Quiet:
    def say(self, text: str) -> None:
        pass

    def track(self, title: str, steps: Sequence[int], total: int) -> Iterator[int]:
        return iter(steps)


QUIET = _Quiet()
