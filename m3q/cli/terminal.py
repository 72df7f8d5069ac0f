"""Messages and progress on stderr: a bar in a terminal, and a line for each step in a log."""

import sys
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from m3q.configs.units import duration_text

_FEW_STEPS = 130
_SECONDS_BETWEEN_LINES = 30


def printable(text: str) -> str:
    """Names come from untrusted checkpoints, and must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


class Terminal:
    def __init__(self) -> None:
        self._console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def track(self, title: str, steps: Sequence[int], total: int) -> Iterator[int]:
        columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        in_log = not self._console.is_terminal
        earlier, started, logged = total - len(steps), time.monotonic(), 0.0
        with Progress(*columns, console=self._console, disable=in_log) as bar:
            task = bar.add_task("", total=total, completed=earlier)
            for done, step in enumerate(steps, 1):
                yield step
                elapsed, left = time.monotonic() - started, len(steps) - done
                note = f"{duration_text(elapsed / done * left)} left" if left else f"took {duration_text(elapsed)}"
                bar.update(task, advance=1, description=note)
                if in_log and (total <= _FEW_STEPS or not left or elapsed >= logged + _SECONDS_BETWEEN_LINES):
                    logged = elapsed
                    self.say(f"{title}: {earlier + done}/{total}, {note}")
