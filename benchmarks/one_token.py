"""All of M3's weight products for one token, in one CUDA graph, at two choices of dense bits."""

import argparse
import json
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from itertools import cycle

import torch

from benchmarks.dense_layers import M3, Linear, copies, products
from benchmarks.moe_layer import CONTENDERS, CUDA, Contender
from benchmarks.timing import ceilings, median_seconds
from m3q.configs.budget import DEFAULT_DENSE_BITS
from m3q.configs.plan import UNQUANTIZED
from m3q.models.roles import DENSE_KINDS, Kind

WIDTHS = (DEFAULT_DENSE_BITS, UNQUANTIZED), (6, 8)  # of the dense matrices and of the head
QUANTIZED_KINDS = DENSE_KINDS | {Kind.HEAD}


@cache
def _linears(shape: tuple[int, int], bits: int) -> Iterator[Linear]:
    return cycle(copies(shape, bits))


def token(experts: Contender, dense_bits: int, head_bits: int, kinds: Collection[Kind]) -> tuple[Callable, float]:
    """Return a function that runs the products of these kinds and the routed experts, and the bytes that it reads."""
    calls, total, routings = [], 0.0, experts.routings(1)
    for layer in (*range(M3.layers), None):
        for (kind, _), (rows, columns) in products(layer).items():
            if kind in kinds:
                bits = dense_bits if kind in DENSE_KINDS else head_bits if kind is Kind.HEAD else UNQUANTIZED
                calls.append(
                    partial(next(_linears((rows, columns), bits)), torch.randn(1, columns, device=CUDA).bfloat16())
                )
                total += rows * columns * (bits / 8 + (bits != UNQUANTIZED) * 2 / 128)
        if layer in M3.moe_layers:  # one layer's experts serve for all, since the cache has lost them by the next
            calls.append(partial(experts.layer, *routings[layer]))
            total += experts.mean_bytes([routings[layer]])
    return lambda: [call() for call in calls], total


def compare(experts: Contender, kinds: Collection[Kind], bandwidth: float) -> dict[str, object]:
    runs, totals = zip(*(token(experts, *widths, kinds) for widths in WIDTHS), strict=True)
    times = median_seconds(runs)
    return {
        "ms": [round(seconds * 1e3, 3) for seconds in times],
        "gb": [round(total / 1e9, 2) for total in totals],
        "bandwidth_share": [
            round(total / seconds / bandwidth, 2) for total, seconds in zip(totals, times, strict=True)
        ],
        "ratio": round(times[0] / times[1], 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", choices=CONTENDERS, nargs="+", default=["int", "trellis"])
    args = parser.parse_args()
    _, bandwidth = ceilings()
    print(json.dumps({"card": torch.cuda.get_device_name(), "copy_tb_s": round(bandwidth / 1e12, 2), "bits": WIDTHS}))
    for name in args.experts:
        experts = Contender("m3", *CONTENDERS[name])
        for beside in ((), (Kind.INDEXER, Kind.ROUTER)):
            report = compare(experts, QUANTIZED_KINDS.union(beside), bandwidth)
            print(json.dumps({"experts": name, "unquantized": beside, **report}), flush=True)


if __name__ == "__main__":
    main()
