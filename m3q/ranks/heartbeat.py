"""End the job when a rank falls silent. A machine that hangs or drops off the network closes no connection."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from m3q.errors import GO_ON, InputError

_PATIENCE_VARIABLE, _PATIENCE_SECONDS = "M3Q_RANK_TIMEOUT", 120.0
_BEATS = 20  # in that time
_FIRST_BEAT_BEATS = 10 * _BEATS  # another machine may be slow to start


@contextmanager
def heartbeat(store: Any, rank: int, size: int) -> Iterator[None]:
    """It ends the process, since a thread that waits for the silent rank cannot be woken."""
    patience, stopped = _patience(), threading.Event()
    # Beats are counted, and not seconds, so that a whole job can be suspended and go on.
    allowed = {other: _FIRST_BEAT_BEATS for other in range(size) if other != rank}

    def beat() -> None:
        heard = dict.fromkeys(allowed, 0)
        while not stopped.is_set():
            with suppress(RuntimeError):  # the store lives on one of the machines
                store.add(f"beats/{rank}", 1)
                for other in heard:
                    if (count := store.add(f"beats/{other}", 0)) != heard[other]:
                        heard[other], allowed[other] = count, _BEATS
            stopped.wait(patience / _BEATS)

    def judge() -> None:
        while not stopped.wait(patience / _BEATS):
            for other in allowed:
                allowed[other] -= 1
                if allowed[other] < 0:
                    fault = f"Rank {other} has been silent for {patience:g} s, the limit in {_PATIENCE_VARIABLE}."
                    print(f"error: {fault} {GO_ON}", file=sys.stderr, flush=True)
                    os._exit(1)

    threads = [threading.Thread(target=target, daemon=True) for target in (beat, judge)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopped.set()
        threads[0].join(timeout=2)


def _patience() -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(_PATIENCE_VARIABLE) or _PATIENCE_SECONDS)) < 1e6:
            return seconds
    raise InputError(f"{_PATIENCE_VARIABLE} is {os.environ[_PATIENCE_VARIABLE]!r}. Give a number of seconds.")
