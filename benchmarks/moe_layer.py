"""One real-size MoE layer in a CUDA graph, routing ids to weighted sum: m3q's kernels against Humming's 4 bits."""

import argparse
import json
import random
import statistics
import time
from functools import partial
from importlib import import_module

import torch

from benchmarks.generate import CONFIGS
from benchmarks.timing import ceilings, median_seconds
from m3q.formats.trellis.code import DEFAULT_CODEBOOK
from m3q.kernels.packed import PackedMatrices, TrellisMatrices
from m3q.models.families.table import family_of

CUDA = torch.device("cuda")
# Both have a mean of 3.203.
INTEGER_MIX = 18 * [2] + 78 * [3] + 29 * [4] + 3 * [8]
TRELLIS_MIX = 2 * [1.5] + 6 * [2] + 18 * [2.5] + 50 * [3] + 32 * [3.5] + 18 * [4] + 2 * [8]
# The back end, the bit widths, and whether it does without Hopper's instructions.
CONTENDERS = {
    "humming": ("humming", [4], False),
    "int": ("mixed", INTEGER_MIX, False),
    "int_portable": ("mixed", INTEGER_MIX, True),
    "trellis": ("trellis", TRELLIS_MIX, False),
    "trellis_portable": ("trellis", TRELLIS_MIX, True),
}
GROUP_SIZE = 128

Routing = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def random_matrices(
    backend: str, shape: tuple[int, int], widths: list
) -> tuple[PackedMatrices | TrellisMatrices, float]:
    """Also returns the bytes of one matrix's scales."""
    if backend == "trellis":
        trellis = TrellisMatrices(shape, widths, DEFAULT_CODEBOOK, CUDA)
        trellis.words.random_(-(2**31), 2**31)
        trellis.row_scales.uniform_(5e-6, 1e-5)
        trellis.column_scales.copy_(torch.randn(trellis.column_scales.shape, device=CUDA).sign())
        return trellis, trellis.row_scales[0].nbytes + trellis.column_scales[0].nbytes
    matrices = PackedMatrices(shape, widths, GROUP_SIZE, CUDA)
    matrices.words.random_(-(2**31), 2**31)
    matrices.scales.uniform_(0.002, 0.004)
    return matrices, matrices.scales[0].nbytes


class Contender:
    def __init__(self, family: str, backend: str, widths: list, is_portable: bool) -> None:
        config = CONFIGS[family](1)
        self.model = model = family_of(config).architecture(config)
        self.top_k = config.get("text_config", config)["num_experts_per_tok"]
        shapes = (2 * model.expert_width, model.hidden_size), (model.hidden_size, model.expert_width)
        torch.cuda.synchronize()
        before, shuffler, pair = torch.cuda.memory_allocated(), random.Random(0), []
        self.bytes_by_expert = torch.zeros(model.experts, device=CUDA)
        for rows, columns in shapes:
            chosen = shuffler.sample(widths * (model.experts // len(widths)), model.experts)
            matrices, scale_bytes = random_matrices(backend, (rows, columns), chosen)
            pair.append(matrices)
            self.bytes_by_expert += rows * columns * torch.tensor(chosen, device=CUDA) / 8 + scale_bytes
        started = time.perf_counter()
        module = import_module(f"m3q.kernels.{backend}_backend")
        module.portable = is_portable
        local_of = torch.arange(model.experts, dtype=torch.int32, device=CUDA)
        self.layer = module.Experts(*pair, local_of, model.activation, torch.bfloat16)
        del pair, matrices
        torch.cuda.synchronize()
        self.repack_s = time.perf_counter() - started
        self.resident_ratio = (torch.cuda.memory_allocated() - before) / self.bytes_by_expert.sum().item()

    def routings(self, tokens: int) -> list[Routing]:
        """So many that the cache holds nothing useful when an expert comes round again."""
        torch.manual_seed(tokens)
        made = []
        for _ in range(max(128 // tokens, 4)):
            weights, ids = torch.rand(tokens, self.model.experts, device=CUDA).topk(self.top_k)
            made.append((torch.randn(tokens, self.model.hidden_size, device=CUDA).bfloat16(), ids.int(), weights))
        return made

    def mean_bytes(self, routings: list[Routing]) -> float:
        return statistics.mean(self.bytes_by_expert[ids.unique()].sum().item() for _, ids, _ in routings)

    def run(self, routings: list[Routing]) -> None:
        for routing in routings:
            self.layer(*routing)


def compare(contenders: dict[str, Contender], tokens: int, bandwidth: float) -> dict[str, dict[str, float]]:
    """Each contender's time, its share of copy bandwidth, and its speed as a multiple of the first one's."""
    routings = next(iter(contenders.values())).routings(tokens)
    totals = median_seconds([partial(contender.run, routings) for contender in contenders.values()])
    medians = [total / len(routings) for total in totals]
    return {
        name: {
            "us": round(seconds * 1e6, 1),
            "bandwidth_share": round(contender.mean_bytes(routings) / seconds / bandwidth, 2),
            "ratio": round(medians[0] / seconds, 3),
        }
        for (name, contender), seconds in zip(contenders.items(), medians, strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", choices=CONFIGS, nargs="+")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 2048])
    parser.add_argument("--contenders", choices=CONTENDERS, nargs="+", default=list(CONTENDERS))
    args = parser.parse_args()
    _, bandwidth = ceilings()
    print(json.dumps({"card": torch.cuda.get_device_name(), "copy_tb_s": round(bandwidth / 1e12, 2)}))
    for family in args.families:
        contenders = {name: Contender(family, *CONTENDERS[name]) for name in args.contenders}
        for name, each in contenders.items():
            print(json.dumps({"family": family, name: {"resident": each.resident_ratio, "repack_s": each.repack_s}}))
        for tokens in args.tokens:
            print(json.dumps({"tokens": tokens, **compare(contenders, tokens, bandwidth)}), flush=True)


if __name__ == "__main__":
    main()
