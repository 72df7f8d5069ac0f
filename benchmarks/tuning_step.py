"""One sign-gradient step on a real-size M3 layer, batch 8×2048: m3q against compiled auto-round, on one GPU."""

import argparse
import gc
import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import MiniMaxM3VLForCausalLM, MiniMaxM3VLTextConfig, PreTrainedTokenizerFast

from benchmarks.generate import generate, m3_config
from benchmarks.timing import ceilings, seconds
from m3q.formats.integer import round_to_nearest
from m3q.formats.table import INT
from m3q.kernels import tuning_torch, tuning_triton
from m3q.models.families.table import family_of
from m3q.models.model import Model
from m3q.models.roles import Kind
from m3q.models.stream import StreamedModel
from m3q.quantize.auto_round import UnfusedLayer, tune_block
from m3q.quantize.ldlq import Rounding
from m3q.quantize.needs import experts_at_once
from m3q.quantize.sign_sgd import SignSGD

CUDA = torch.device("cuda")
M3 = family_of(m3_config(1)).architecture(m3_config(1))
WINDOWS, LENGTH, TOP_K = 8, 2048, 4
VOCABULARY, PEER_STEPS = 1024, 12
SCHEME = INT.scheme(3, 128)


def m3q_step(kernels: ModuleType, tokens: int) -> float:
    """Seconds for each expert, with its tokens gathered from the layer's as the tuner does."""
    group, hidden, width = experts_at_once(M3.hidden_size, M3.expert_width), M3.hidden_size, M3.expert_width
    starts = []
    for rows, columns in ((2 * width, hidden), (hidden, width)):
        plain = round_to_nearest(torch.randn(group, rows, columns, device=CUDA) * columns**-0.5, SCHEME)
        starts.append(
            Rounding(plain.codes.float(), plain.scales.float(), INT.quantizer([SCHEME] * group, [plain.codes], kernels))
        )
    inputs, targets = torch.randn(2, WINDOWS * LENGTH, hidden, device=CUDA, dtype=torch.bfloat16)
    metric = torch.randn(hidden, hidden, device=CUDA, dtype=torch.bfloat16)
    descent = SignSGD(*starts, M3.activation, metric, 100_000, kernels)

    def step() -> None:
        picks = torch.randint(len(inputs), (group, tokens), device=CUDA)
        descent.step(inputs[picks], targets[picks])

    return seconds(step) / group


def peer_config(experts: int) -> dict[str, Any]:
    # The top k shrinks with the experts, so that each gets the 512 tokens that it has in M3.
    routing = {"num_local_experts": experts, "num_experts_per_tok": max(TOP_K * experts // M3.experts, 1)}
    # The indexer changes nothing at this length, and would only slow the peer.
    return m3_config(1, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, sparse_attention_config={}, **routing)


def run_stock(config: dict[str, Any], windows: torch.Tensor) -> None:
    """The library as its users call it, on transformers' model."""
    from auto_round import AutoRound

    with CUDA:
        model = MiniMaxM3VLForCausalLM._from_config(
            MiniMaxM3VLTextConfig(**config["text_config"]), dtype=torch.bfloat16
        )
    dense = {name: {"bits": 16} for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"end": 0}, "end")), eos_token="end")
    sizes = {"iters": PEER_STEPS, "batch_size": WINDOWS, "nsamples": WINDOWS, "seqlen": LENGTH}
    data, place = list(windows.split(1)), {"device_map": str(CUDA), "enable_torch_compile": CUDA.type == "cuda"}
    AutoRound(model, tokenizer, scheme="W3A16", layer_config=dense, dataset=data, **sizes, **place).quantize()


def run_as_engine(config: dict[str, Any], windows: torch.Tensor) -> None:
    """The library as `--engine auto-round` calls it, with gate and up as one matrix."""
    with tempfile.TemporaryDirectory() as scratch:
        stream = StreamedModel(Model.open(generate(Path(scratch), config)), LENGTH, CUDA)
        block, hidden = UnfusedLayer(stream.layer(0)), stream.embed(windows)
    schemes = {role: SCHEME for role in block.linears() if role.kind is Kind.EXPERT}
    tune_block(block, schemes, hidden, hidden.clone(), PEER_STEPS, seed=0)


PEERS = {"stock": run_stock, "engine": run_as_engine}


def peer_step(peer: str, experts: int) -> float:
    """Seconds for each expert, between optimizer steps inside auto-round's own loop."""
    times = []

    def note_time(*_: object) -> None:
        torch.cuda.synchronize()
        times.append(time.perf_counter())

    with register_optimizer_step_post_hook(note_time):
        PEERS[peer](peer_config(experts), torch.randint(1, VOCABULARY, (WINDOWS, LENGTH)))
    return statistics.median(b - a for a, b in pairwise(times[3:])) / experts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-experts", type=int, nargs="+", default=[96, 64, 32], help="tried until one fits")
    parser.add_argument("--peer", choices=PEERS, default="stock")
    args = parser.parse_args()

    tokens = WINDOWS * LENGTH * TOP_K // M3.experts
    flop_rate, bandwidth = ceilings()
    fused, unfused = m3q_step(tuning_triton, tokens), m3q_step(tuning_torch, tokens)
    weights, down = 3 * M3.hidden_size * M3.expert_width, M3.hidden_size * M3.expert_width
    # Forward and weight gradients of all three matrices, back through down, and the output metric.
    matmul_floor = 2 * tokens * (2 * weights + down + M3.hidden_size**2) / flop_rate
    # The update reads and writes I16 positions, reads BF16 gradients and writes BF16 weights.
    update_floor = 8 * weights / bandwidth
    report = {
        "card": torch.cuda.get_device_name(),
        "matmul_tflop_s": flop_rate / 1e12,
        "copy_tb_s": bandwidth / 1e12,
        "m3q_ms_per_expert": fused * 1e3,
        "m3q_torch_path_ms_per_expert": unfused * 1e3,
        "m3q_gib": torch.cuda.max_memory_allocated() / 2**30,
        "matmuls_at_full_rate_share": matmul_floor / fused,
        "update_at_full_bandwidth_share": update_floor / fused,
    }
    print(json.dumps(report, indent=2), flush=True)
    for experts in args.peer_experts:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            peer = peer_step(args.peer, experts)
        except torch.OutOfMemoryError:
            print(f"auto-round runs out of memory with {experts} experts", flush=True)
            continue
        memory = torch.cuda.max_memory_allocated() / 2**30
        print(
            json.dumps(
                {"peer_experts": experts, "peer_ms_per_expert": peer * 1e3, "peer_gib": memory, "ratio": peer / fused}
            )
        )
        break


if __name__ == "__main__":
    main()
