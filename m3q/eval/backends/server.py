"""The `vllm` back end: the very server that `m3q serve` starts, on loopback, for as long as it is needed."""

import ctypes
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from m3q.checkpoint.source import Source
from m3q.configs.budget import Cache
from m3q.configs.evaluation import Evaluation
from m3q.errors import CheckError, InputError
from m3q.eval.backends.api import Endpoint

SERVED_NAME = "model"
_START_SECONDS = 3600  # hundreds of gigabytes may have to be read
_STOP_SECONDS = 20
_SET_PARENT_DEATH_SIGNAL = 1
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_RAISED = re.compile(r"(?:^|[])] |: )([\w.]*(?:Error|Exception|error)(?:: .*)?)$")


@contextmanager
def vllm_server(source: Source, cache: Cache, length: int, evaluation: Evaluation, log: Path) -> Iterator[Endpoint]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endpoint = Endpoint(f"http://127.0.0.1:{port}/v1", secrets.token_hex(), evaluation.timeout)
    name = f"{source.name}@{source.revision}" if source.revision else source.name
    ours = ["--max-model-len", str(length), "--generation-config", "vllm", *evaluation.vllm_args]
    fixed = ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", SERVED_NAME]
    environment = {"VLLM_NO_USAGE_STATS": "1", **os.environ, **gpu_setting(evaluation.device)}
    prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: 0)
    with log.open("wb") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "m3q", "serve", name, "--cache", cache, "--", *ours, *fixed],
            env=environment | {"VLLM_API_KEY": str(endpoint.key)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
            # Even if this process is killed, the server must not go on holding the GPUs.
            preexec_fn=lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM),
        )
    try:
        _wait_for(server, endpoint, log)
        yield endpoint
    except InputError as error:  # from a request, whose advice on addresses is of no use here
        if server.poll() is None:
            raise InputError(f"{error} vLLM's log is {log}.") from error
        raise _failure("stopped", log) from error
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def gpu_setting(device: str) -> dict[str, str]:
    """The server takes every GPU that it sees. `cuda:N` counts among those that this process sees."""
    if not (number := device.partition(":")[2]):
        return {}
    visible = os.environ.get(_VISIBLE)
    return {_VISIBLE: visible.split(",")[int(number)] if visible else number}


def _wait_for(server: "subprocess.Popen[bytes]", endpoint: Endpoint, log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(InputError):
            endpoint.request("/models", retries=False)
            return
        time.sleep(1)
    raise _failure("did not start", log)


def _failure(what: str, log: Path) -> CheckError:
    cause = cause_in(log.read_text(errors="replace").splitlines())
    return CheckError(f"vLLM {what}: {cause:.500}\nIts log is {log}. Try --vllm-args, or --backend torch.")


def cause_in(lines: Sequence[str]) -> str:
    """Find the cause of a failure in vLLM's log.

    A worker's exception comes before those that it sets off, and harmless warnings have tracebacks too.
    """
    raised = [found for line in lines if (found := _RAISED.search(line))]
    logged = [found for found in raised if " ERROR " in found.string]
    return next((found[1] for found in logged + raised[::-1]), "".join(lines[-1:]))
