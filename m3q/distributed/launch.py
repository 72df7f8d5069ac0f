"""Start or join a process group, and end the job when a rank falls silent."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from m3q.configs.recipe import torchrun_place
from m3q.distributed.group import ALONE, ENDLESS, ProcessGroup, RankLost
from m3q.errors import GO_ON, InputError, RunError

_PATIENCE_VARIABLE, _PATIENCE_SECONDS = "M3Q_RANK_TIMEOUT", 120.0
_BEATS = 20  # in that time
_FIRST_BEAT_BEATS = 10 * _BEATS  # another machine may be slow to start
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_FAULT, _READY = "fault", "ready"
_LEAVING_SECONDS = 20  # NCCL may wait for a rank that is gone


@contextmanager
def heartbeat(store: Any, rank: int, size: int) -> Iterator[None]:
    """Watch the other ranks, and end the process if one goes silent. A thread that waits for it cannot be woken."""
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


@contextmanager
def process_group(devices: Sequence[str], follower_module: str) -> Iterator[ProcessGroup]:
    """The module is run for each device but the first, and must call `follow_leader`."""
    if place := torchrun_place():
        store, rank, size = next(dist.rendezvous("env://"))
        with _joined(
            dist.PrefixStore(f"m3q/{place.attempt}", store), ProcessGroup(rank, size, place.local_world_size)
        ) as ranks:
            yield ranks
    elif len(devices) > 1:
        with _started(devices, follower_module) as ranks:
            yield ranks
    else:
        yield ALONE


def follow_leader(work: Callable[[ProcessGroup, str], None]) -> None:
    """The life of a process that `assembled` started. `work` gets its ranks and the name of its device."""
    path, rank, size, device = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches every rank, and the leader speaks for them

    def leave_with_leader() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=leave_with_leader, daemon=True).start()
    store = dist.FileStore(path)
    store.add(_READY, 1)
    try:
        with _joined(store, ProcessGroup(int(rank), int(size), int(size))) as ranks:
            work(ranks, device)
    except (InputError, RunError):  # the leader reports these
        os._exit(1)


@contextmanager
def _joined(store: Any, ranks: ProcessGroup) -> Iterator[ProcessGroup]:
    with heartbeat(store.clone(), ranks.rank, ranks.world_size):  # a wait on the store would hold its connection
        dist.init_process_group("gloo", store=store, rank=ranks.rank, world_size=ranks.world_size, timeout=ENDLESS)
        try:
            yield ranks
        except RankLost as error:
            raise _reported_fault(store) or error from error
        except Exception as error:
            cause = str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
            with suppress(RuntimeError):
                store.set(_FAULT, json.dumps([isinstance(error, InputError), f"Rank {ranks.rank} stopped. {cause}"]))
            raise
        finally:
            leaving = threading.Thread(target=dist.destroy_process_group, daemon=True)
            leaving.start()
            leaving.join(_LEAVING_SECONDS)


def _reported_fault(store: Any) -> Exception | None:
    with suppress(RuntimeError):
        if store.check([_FAULT]):
            is_refusal, message = json.loads(store.get(_FAULT))
            return (InputError if is_refusal else RunError)(message)
    return None


@contextmanager
def _started(devices: Sequence[str], module: str) -> Iterator[ProcessGroup]:
    size, threads = len(devices), max(torch.get_num_threads() // len(devices), 1)
    with ExitStack() as stack:
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        stack.enter_context(_environment(_LOOPBACK | {"OMP_NUM_THREADS": str(threads)}))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        store, followers = dist.FileStore(path), {}
        for rank in range(1, size):
            command = [sys.executable, "-m", module, path, str(rank), str(size), devices[rank]]
            followers[rank] = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2))
            stack.callback(followers[rank].kill)
        try:
            while store.add(_READY, 0) < len(followers):
                if any(follower.poll() is not None for follower in followers.values()):
                    raise RankLost("A rank stopped as it started.")
                time.sleep(0.1)
            with _joined(store, ProcessGroup(0, size, size)) as ranks:
                yield ranks
        except RankLost as error:
            raise _killed(followers) or error from error


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)


def _killed(followers: dict[int, "subprocess.Popen[bytes]"]) -> RunError | None:
    for rank, follower in followers.items():
        with suppress(subprocess.TimeoutExpired):
            if (status := follower.wait(1)) < 0:
                why = ", as happens when the machine runs out of memory" if status == -signal.SIGKILL else ""
                return RunError(f"Rank {rank} was ended by {signal.Signals(-status).name}{why}.")
    return None
