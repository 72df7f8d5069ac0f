"""What a command shows: messages and progress on stderr, then its result on stdout, or one error and an exit status."""

import errno
import gc
import json
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from typer.core import TyperCommand

from m3q.configs.recipe import is_follower, torchrun_place
from m3q.configs.units import duration_text
from m3q.errors import GO_ON, CheckError, InputError, RunError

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
FAILED, REFUSED, INTERRUPTED, TERMINATED = 1, 2, 130, 143
_MANY_OBJECTS = 2_000_000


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


class Outcome(NamedTuple):
    data: dict[str, Any]
    text: str
    status: int = 0


class _Terminated(KeyboardInterrupt):
    """As a rented machine is told before it is taken away."""


def conclude(
    work: Callable[[Terminal], Outcome | None], *, as_json: bool, debug: bool, runs_layers: bool = False
) -> None:
    """`work` returns None on a rank that has nothing to say."""
    terminal, thresholds = Terminal(), gc.get_threshold()
    if not runs_layers:  # a layer's tensors can hang in cycles, but for headers the collector only costs time
        gc.set_threshold(_MANY_OBJECTS)
    handler = signal.signal(signal.SIGTERM, _terminate)
    try:
        with redirect_stdout(sys.stderr):  # libraries print, and stdout is for the result
            outcome = work(terminal)
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            terminal.say(traceback.format_exc())
        status, message = _explain(error)
        terminal.say(f"error: {message}")
        if as_json and not is_follower():
            print(json.dumps({"error": redacted(message)}))
        raise typer.Exit(status) from error
    finally:
        gc.set_threshold(*thresholds)
        signal.signal(signal.SIGTERM, handler)
    if outcome:
        print(json.dumps(outcome.data) if as_json else printable(outcome.text))
        raise typer.Exit(outcome.status)


def _terminate(*_: object) -> None:
    raise _Terminated


def _explain(error: BaseException) -> tuple[int, str]:
    if isinstance(error, InputError):
        return REFUSED, str(error)
    if isinstance(error, CheckError):
        return FAILED, str(error)
    if isinstance(error, RunError):
        return FAILED, f"{error} {GO_ON}"
    if isinstance(error, _Terminated):
        why = ": torchrun ends every rank when one dies" if torchrun_place() else ""
        return TERMINATED, f"Ended by SIGTERM{why}. {GO_ON}"
    if isinstance(error, PermissionError):
        return REFUSED, f"{error.filename}: {error.strerror}. Give yourself access, then run the same command."
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED, f"Interrupted. {GO_ON}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return FAILED, f"The disk is full ({error.strerror}). Free some space. {GO_ON}"
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return (
            FAILED,
            f"Out of memory. Stop other jobs, or start over with fewer or shorter windows. {GO_ON}",
        )
    return FAILED, f"{type(error).__name__}: {error}\n{GO_ON} Add --debug to see the traceback."


class Command(TyperCommand):
    """With --json, a flag that does not parse gives its one object too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        as_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # click's UsageError, which some releases of typer keep private
            if as_json and hasattr(error, "format_message"):
                print(json.dumps({"error": redacted(error.format_message())}))
            raise
