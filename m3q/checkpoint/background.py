"""Write one layer to disk while the next is computed."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch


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
    """A host copy, for a job to write while the original changes."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor)
