"""Messages and progress on stderr: a bar in a terminal, and a line for each step in a log."""

import os
import re
import sys
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from m3q.configs.units import duration_text

_FEW_STEPS = 130
_SECONDS_BETWEEN_LINES = 30
_SECRET_VARIABLES = (
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "OPENAI_API_KEY",
    "M3Q_API_KEY",
    "M3Q_REFERENCE_API_KEY",
    "VLLM_API_KEY",
)
_SECRETS = re.compile(
    r"(?<=:/)(?P<slash>/?)[^\s/]+(?=@)"  # the user and password of an address
    r"|(?P<flag>[?&][\w-]{0,40}(?:token|key|signature|sig|secret|credential)=|--(?:api[-_]key|hf[-_]token)=)[^\s&]+"
    r"|\bhf_[A-Za-z0-9]{20,}",
    re.IGNORECASE,
)
_SECRET_ARGUMENTS = re.compile(r"(--(?:api[-_]key|hf[-_]token))(?: (?:'[^']*'|[^\s-]\S*))+")


def printable(text: str) -> str:
    """Names come from untrusted checkpoints, and must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def redacted(text: str) -> str:
    """Messages quote what users typed and what libraries raised, and users paste them into bug reports."""
    for secret in (os.environ.get(name, "").strip() for name in _SECRET_VARIABLES):
        if len(secret) >= 8:  # a placeholder such as EMPTY is no secret, and may be a word of the message
            text = text.replace(secret, "***")
    return _SECRETS.sub(r"\g<slash>\g<flag>***", _SECRET_ARGUMENTS.sub(r"\1 ***", text))


class Terminal:
    def __init__(self) -> None:
        self._console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def say(self, text: str) -> None:
        self._console.print(printable(redacted(text)))

    def track(self, title: str, steps: Sequence[int], total: int) -> Iterator[int]:
        label = TextColumn("{task.fields[title]}", markup=False)  # a title may hold a folder's name
        columns = label, BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        in_log = not self._console.is_terminal
        earlier, started, logged = total - len(steps), time.monotonic(), 0.0
        with Progress(*columns, console=self._console, disable=in_log) as bar:
            task = bar.add_task("", total=total, completed=earlier, title=printable(title))
            for done, step in enumerate(steps, 1):
                yield step
                elapsed, left = time.monotonic() - started, len(steps) - done
                note = f"{duration_text(elapsed / done * left)} left" if left else f"took {duration_text(elapsed)}"
                bar.update(task, advance=1, description=note)
                if in_log and (total <= _FEW_STEPS or not left or elapsed >= logged + _SECONDS_BETWEEN_LINES):
                    logged = elapsed
                    self.say(f"{title}: {earlier + done}/{total}, {note}")
