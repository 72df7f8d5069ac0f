"""The trellis search's rate on a GPU, and the time to round one M3 layer's experts."""

import argparse
import json
import time
from collections.abc import Callable

import torch

from benchmarks.timing import ceilings, seconds
from m3q.formats.trellis.code import (
    CODEBOOKS,
    DEFAULT_CODEBOOK,
    MOST_DOUBLINGS,
    RING_ROWS,
    RING_STEPS,
    RING_WEIGHTS,
    SEAM_STEPS,
)
from m3q.formats.trellis.encode import quantize
from m3q.kernels.trellis_search import cuda_search

EXPERTS, SHAPES = 128, ((6144, 6144), (6144, 3072))
BIT_WIDTHS = (3, 3.5, 3, 2.5, 3, 4, 3.5, 3)  # a mean of 3.19
RINGS = 16 * 132 * 6


def search_rates(codebook: str) -> None:
    """A candidate is one window's cost at one step, and takes one comparison: the unit that limits the search."""
    flops, _ = ceilings()
    for code in CODEBOOKS[codebook]:
        targets = torch.randn(1, 1, RINGS, RING_WEIGHTS, device="cuda") * code.deviation
        doublings = torch.randint_like(targets[..., :RING_ROWS], MOST_DOUBLINGS + 1, dtype=torch.int32)
        took = seconds(lambda: cuda_search(targets, doublings, [code]))  # noqa: B023
        candidates = RINGS * (RING_STEPS + 2 * SEAM_STEPS) * 2**code.window_bits / took
        report = {"bits": code.bits, "g_weights_s": round(targets.numel() / took / 1e9, 2)}
        report |= {"t_candidates_s": round(candidates / 1e12, 1), "tensor_share": round(16 * candidates / flops, 2)}
        print(json.dumps(report), flush=True)


def random_hessian(size: int) -> torch.Tensor:
    inputs = torch.randn(size // 2, size, device="cuda") * torch.randn(size, device="cuda").mul(0.5).exp()
    hessian = inputs.T @ inputs
    return hessian / hessian.diagonal().mean() + 0.2 * torch.eye(size, device="cuda")


def wall_seconds(work: Callable[[], object]) -> float:
    work()
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def layer_time(codebook: str, batch: int) -> None:
    """One batch of each projection, times the batches in a layer. It factorizes the Hessians, but is given them."""
    torch.cuda.reset_peak_memory_stats()
    total, bit_widths = 0.0, (BIT_WIDTHS * batch)[:batch]
    for rows, columns in SHAPES:
        weights = list(torch.randn(batch, rows, columns, device="cuda", dtype=torch.bfloat16))
        inputs = [random_hessian(columns) for _ in weights]
        outputs = [random_hessian(rows) for _ in range(batch if rows == columns else 1)]  # down's is the layer's
        total += wall_seconds(
            lambda: quantize(weights, inputs, outputs, bit_widths, codebook=codebook, search=cuda_search)  # noqa: B023
        )
    peak = torch.cuda.max_memory_allocated() / 2**30
    print(json.dumps({"batch": batch, "layer_s": round(total * EXPERTS / batch, 1), "peak_gib": round(peak, 1)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codebook", choices=CODEBOOKS, default=DEFAULT_CODEBOOK)
    parser.add_argument("--batch", type=int, nargs="+", default=[4, 8])
    args = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = True  # as in the tuner
    print(json.dumps({"card": torch.cuda.get_device_name(), "codebook": args.codebook}))
    search_rates(args.codebook)
    for batch in args.batch:
        layer_time(args.codebook, batch)


if __name__ == "__main__":
    main()
