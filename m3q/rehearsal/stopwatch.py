"""Time a run's steps as they are reported, and scale them to a deeper model."""

import time
from collections.abc import Iterator, Sequence

from m3q.configs.progress import Progress


class Stopwatch:
    def __init__(self, progress: Progress) -> None:
        self._progress, self._started = progress, time.monotonic()
        self._last_steps: dict[str, float] = {}
        self.say = progress.say

    def track(self, title: str, steps: Sequence[int], total: int) -> Iterator[int]:
        for step in self._progress.track(title, steps, total):
            started = time.monotonic()
            yield step
            self._last_steps[title] = time.monotonic() - started

    @property
    def passes(self) -> int:
        return len(self._last_steps)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def seconds_with(self, more_layers: int) -> float:
        """Each pass ends on a layer with experts, by when the kernels are compiled."""
        return self.seconds + more_layers * sum(self._last_steps.values())
