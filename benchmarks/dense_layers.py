"""M3's linear layers in a CUDA graph: m3q's dense kernels, against Humming at the same bits and cuBLAS in BF16."""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

import torch

from benchmarks.generate import m3_config
from benchmarks.moe_layer import CUDA, random_matrices
from benchmarks.timing import ceilings, median_seconds
from m3q.configs.plan import UNQUANTIZED
from m3q.models.families.table import family_of
from m3q.models.roles import DENSE_KINDS, DOWN, Kind

Linear = Callable[[torch.Tensor], torch.Tensor]
_IS_SPARSE = 3 * [0] + 57 * [1]
_CONFIG = m3_config(
    60,
    dense_intermediate_size=12288,
    moe_layer_freq=_IS_SPARSE,
    sparse_attention_config={"sparse_attention_freq": _IS_SPARSE},
)
M3 = family_of(_CONFIG).architecture(_CONFIG)
_CYCLED_WEIGHTS = 400_000_000  # so many are used in turn that the L2 cache holds none when it comes round again


def products(layer: int | None) -> dict[tuple[Kind, bool], tuple[int, int]]:
    """A layer's shapes as vLLM fuses them, by kind and whether they give its output. None means the head."""
    fused = defaultdict(list)
    for role, shape in M3.other_shapes.items():
        if role.layer == layer and len(shape) == 2 and role.kind is not Kind.EMBEDDING:
            fused[role.kind, role.part in ("o", DOWN)].append(shape)
    return {key: (sum(rows for rows, _ in shapes), shapes[0][1]) for key, shapes in fused.items()}


def random_linear(shape: tuple[int, int], bits: int, backend: str = "dense") -> Linear:
    if bits == UNQUANTIZED:
        return partial(torch.nn.functional.linear, weight=torch.randn(shape, dtype=torch.bfloat16, device=CUDA))
    matrix, _ = random_matrices(backend, shape, [bits])
    return import_module(f"m3q.kernels.{backend}_backend").Linear(matrix, torch.bfloat16)


def copies(shape: tuple[int, int], bits: int, backend: str = "dense") -> list[Linear]:
    return [random_linear(shape, bits, backend) for _ in range(-(-_CYCLED_WEIGHTS // (shape[0] * shape[1])))]


def compare(contenders: dict[str, list[Linear]], tokens: int, columns: int) -> dict[str, float]:
    """The microseconds of one product."""
    inputs, repeats = torch.randn(tokens, columns, device=CUDA).bfloat16(), max(4 // tokens, 1)

    def run(linears: Sequence[Linear]) -> None:
        for linear in repeats * linears:
            linear(inputs)

    totals = median_seconds([partial(run, linears) for linears in contenders.values()])
    times = zip(contenders.items(), totals, strict=True)
    return {name: round(1e6 * total / repeats / len(linears), 1) for (name, linears), total in times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 2048])
    parser.add_argument("--bits", type=int, nargs="+", default=[6, 8])
    parser.add_argument("--backends", nargs="+", default=["dense", "humming"])
    args = parser.parse_args()
    print(json.dumps({"card": torch.cuda.get_device_name(), "copy_tb_s": round(ceilings()[1] / 1e12, 2)}))
    for (kind, _), shape in (products(M3.layers - 1) | products(0) | products(None)).items():
        if kind in DENSE_KINDS | {Kind.HEAD}:
            contenders = {f"{name}_{bits}": copies(shape, bits, name) for bits in args.bits for name in args.backends}
            contenders["bf16"] = copies(shape, UNQUANTIZED)
            for tokens in args.tokens:
                times = compare(contenders, tokens, shape[1])
                print(json.dumps({"kind": kind, "shape": shape, "tokens": tokens, **times}), flush=True)


if __name__ == "__main__":
    main()
