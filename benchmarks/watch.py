"""Run the real `m3q` command, and watch it from outside."""

import json
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import psutil


@dataclass
class Watched:
    result: dict[str, Any] = field(default_factory=dict)
    lines: list[tuple[float, str]] = field(default_factory=list)  # stderr, with seconds since the start
    wall_s: float = 0
    cpu_s: float = 0
    host_bytes: int = 0
    gpu_bytes: int = 0  # by the driver's count, so with torch's cache and the CUDA context

    def time_of(self, prefix: str) -> float:
        return next(seconds for seconds, line in self.lines if line.startswith(prefix))


def watch(*arguments: object, gpu: bool = False) -> Watched:
    if gpu:
        import pynvml

        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(0)
        idle = pynvml.nvmlDeviceGetMemoryInfo(card).used
    command = [sys.executable, "-m", "m3q", *map(str, arguments), "--json"]
    watched, started = Watched(), time.perf_counter()
    child = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def read_lines() -> None:
        for line in child.stderr:
            watched.lines.append((time.perf_counter() - started, line))
            print(f"{watched.lines[-1][0]:7.1f} s  {line}", end="", file=sys.stderr, flush=True)

    reader = threading.Thread(target=read_lines)
    reader.start()
    while reader.is_alive():
        watched.host_bytes = max(watched.host_bytes, child.memory_info().rss)
        if gpu:
            watched.gpu_bytes = max(watched.gpu_bytes, pynvml.nvmlDeviceGetMemoryInfo(card).used - idle)
        time.sleep(0.02)
    watched.wall_s, watched.cpu_s = time.perf_counter() - started, sum(child.cpu_times()[:2])
    watched.result = json.loads(child.stdout.read() or "{}")
    if child.wait():
        raise SystemExit(f"m3q {arguments[0]} failed: {watched.result}")
    return watched
