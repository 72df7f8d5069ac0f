"""Time work on a GPU, and measure what the card can do."""

from collections.abc import Callable

import torch
from triton.testing import do_bench


def seconds(work: Callable[[], object]) -> float:
    return do_bench(work, warmup=100, rep=500, return_mode="median") / 1e3


def ceilings() -> tuple[float, float]:
    """This card's FLOP/s in BF16, and bytes a second in a copy, read plus written."""
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    block, copy = torch.randn(2, 2**28, device="cuda")
    return 2 * 8192**3 / seconds(lambda: matrix @ matrix), 2 * block.nbytes / seconds(lambda: copy.copy_(block))
