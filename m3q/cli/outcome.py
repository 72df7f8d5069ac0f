"""How every command ends: its result on stdout, or one clear error and an exit status."""

import errno
import gc
import json
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand

from m3q.cli.terminal import Terminal, printable, redacted
from m3q.configs.torchrun import is_follower, torchrun_place
from m3q.errors import GO_ON, CheckError, InputError, RunError

FAILED, REFUSED, INTERRUPTED, TERMINATED = 1, 2, 130, 143
_MANY_OBJECTS = 2_000_000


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
