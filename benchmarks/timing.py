"""Time work on a GPU, and measure what the card can do."""

import random
import statistics
from collections.abc import Callable, Sequence

import torch
from triton.testing import do_bench

ROUNDS = 7


def seconds(work: Callable[[], object]) -> float:
    return do_bench(work, warmup=100, rep=500, return_mode="median") / 1e3


def graph_timer(work: Callable[[], object]) -> Callable[[], float]:
    """Capture `work` in a CUDA graph. Each call of the result gives the seconds of one replay."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()

    def timer() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return timer


def median_seconds(works: Sequence[Callable[[], object]]) -> list[float]:
    """Time each in a CUDA graph. They take turns in random order, since the clock depends on what ran last."""
    times: dict[Callable[[], float], list[float]] = {graph_timer(work): [] for work in works}
    shuffler = random.Random(0)
    for _ in range(ROUNDS):
        for timer in shuffler.sample(list(times), len(times)):
            times[timer].append(timer())
    return [statistics.median(own) for own in times.values()]


def ceilings() -> tuple[float, float]:
    """This card's FLOP/s in BF16, and bytes a second in a copy, read plus written."""
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    block, copy = torch.randn(2, 2**28, device="cuda")
    return 2 * 8192**3 / seconds(lambda: matrix @ matrix), 2 * block.nbytes / seconds(lambda: copy.copy_(block))
