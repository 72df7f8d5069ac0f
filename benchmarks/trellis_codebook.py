"""The trellis codebooks' squared error on Gaussian weights, or with --evolve, the search that chose them. On a GPU."""

import argparse
import json
import random
from collections.abc import Sequence
from dataclasses import replace

import torch

from m3q.formats.trellis.code import CODEBOOKS, RING_ROWS, RING_WEIGHTS, Code, project
from m3q.kernels.trellis_search import cuda_search

POPULATION, PARENTS = 512, 24


def squared_errors(codes: Sequence[Code], rings: int) -> list[float]:
    """For weights of variance 1. All the codes meet the same, fresh weights."""
    weights = torch.randn(rings, RING_WEIGHTS, device="cuda")
    deviations = weights.new_tensor([code.deviation for code in codes]).view(-1, 1, 1)
    multipliers = torch.tensor([code.multiplier for code in codes], device="cuda").view(-1, 1, 1)
    targets = (weights * deviations)[None]
    windows = cuda_search(targets, torch.zeros_like(targets[..., :RING_ROWS]), codes)[0]
    return (project(windows * multipliers).flatten(2) / deviations - weights).square().mean((1, 2)).tolist()


def best(codes: Sequence[Code], count: int, rings: int) -> list[Code]:
    errors = dict(zip(codes, squared_errors(codes, rings), strict=True))
    return sorted(errors, key=errors.__getitem__)[:count]


def evolve(code: Code, generations: int) -> Code:
    """Keep the best multipliers, and change a byte or two of each. Then choose the deviation."""
    chance, parents = random.Random(0), [code]
    for generation in range(generations):
        children = []
        for _ in range(POPULATION):
            changed = 0xFF << 8 * chance.randrange(4) | 0xFF << 8 * chance.randrange(4) if generation > 1 else -1
            multiplier = chance.choice(parents).multiplier ^ chance.getrandbits(32) & changed
            children.append(replace(code, multiplier=multiplier))
        parents = best(parents + best(children, 2 * PARENTS, 384), PARENTS, 4096)
    finalists = best(parents, 4, 8192)
    spreads = range(int(code.deviation) - 8, int(code.deviation) + 9, 2)
    return best([replace(each, deviation=deviation) for each in finalists for deviation in spreads], 1, 8192)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("codebooks", choices=CODEBOOKS, nargs="+")
    parser.add_argument("--evolve", type=int, default=0, metavar="GENERATIONS")
    args = parser.parse_args()
    torch.manual_seed(0)
    for name in args.codebooks:
        for stored in CODEBOOKS[name]:
            code = evolve(stored, args.evolve) if args.evolve else stored
            report = {"codebook": name, "bits": code.bits, "window_bits": code.window_bits}
            report |= {"multiplier": f"0x{code.multiplier:08X}", "deviation": code.deviation}
            print(json.dumps(report | {"squared_error": round(squared_errors([code], 32768)[0], 5)}), flush=True)


if __name__ == "__main__":
    main()
