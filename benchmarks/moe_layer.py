"""One real-size MoE layer in a CUDA graph, routing ids to weighted sum: mixed widths against Humming's 4 bits."""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.generate import CONFIGS
from benchmarks.timing import ceilings
from m3q.kernels.layers import PackedExperts
from m3q.kernels.packed import PackedMatrices
from m3q.models.families.table import family_of

CUDA = torch.device("cuda")
MIX = 18 * [2] + 78 * [3] + 29 * [4] + 3 * [8]  # a mean of 3.203
GROUP_SIZE, ROUNDS = 128, 7

Routing = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class Contender:
    def __init__(self, family: str, widths: list[int], backend: str) -> None:
        config = CONFIGS[family](1)
        self.model = model = family_of(config).architecture(config)
        self.top_k = config.get("text_config", config)["num_experts_per_tok"]
        shapes = (2 * model.expert_width, model.hidden_size), (model.hidden_size, model.expert_width)
        torch.cuda.synchronize()
        before, shuffler, pair = torch.cuda.memory_allocated(), random.Random(0), []
        self.bytes_by_expert = torch.zeros(model.experts, device=CUDA)
        for rows, columns in shapes:
            chosen = shuffler.sample(widths * (model.experts // len(widths)), model.experts)
            pair.append(PackedMatrices((rows, columns), chosen, GROUP_SIZE, CUDA))
            pair[-1].words.random_(-(2**31), 2**31)
            pair[-1].scales.uniform_(0.002, 0.004)
            self.bytes_by_expert += rows * columns * (torch.tensor(chosen, device=CUDA) / 8 + 2 / GROUP_SIZE)
        started = time.perf_counter()
        self.layer = PackedExperts(family, *pair, list(range(model.experts)), model.activation, torch.bfloat16, backend)
        del pair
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

    def timer(self, routings: list[Routing]) -> Callable[[], float]:
        """Each call replays all the routings, and gives the seconds for one."""
        self.layer(*routings[0])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for routing in routings:
                self.layer(*routing)

        def seconds() -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1e3 / len(routings)

        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", choices=CONFIGS, nargs="+")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 2048])
    parser.add_argument("--backend", default="mixed", help="for the mixed widths")
    args = parser.parse_args()
    _, bandwidth = ceilings()
    print(json.dumps({"card": torch.cuda.get_device_name(), "copy_tb_s": round(bandwidth / 1e12, 2)}))
    for family in args.families:
        both = {"m3q": Contender(family, MIX, args.backend), "peer": Contender(family, [4], "humming")}
        ours = both["m3q"]
        print(json.dumps({"family": family, "resident_ratio": ours.resident_ratio, "repack_s": ours.repack_s}))
        for tokens in args.tokens:
            routings = ours.routings(tokens)
            timers = [contender.timer(routings) for contender in both.values()]
            rounds = [
                [timer() for timer in timers] for _ in range(ROUNDS)
            ]  # in turn, so that both meet the same clocks
            report = {"tokens": tokens}
            for (name, contender), times in zip(both.items(), zip(*rounds, strict=True), strict=True):
                seconds = statistics.median(times)
                share = contender.mean_bytes(routings) / seconds / bandwidth
                report |= {f"{name}_us": round(seconds * 1e6, 1), f"{name}_bandwidth_share": round(share, 2)}
            print(json.dumps(report | {"ratio": round(report["peer_us"] / report["m3q_us"], 3)}), flush=True)


if __name__ == "__main__":
    main()
