"""Stock vLLM's GPU runner with m3q's kernels, in BF16, with the flags that `m3q serve` prints."""

import subprocess
import sys
from importlib.util import find_spec
from itertools import product

import pytest
import torch

from benchmarks.vllm_decode import THINKING_TOKENS
from tests import tiny
from tests.vllm.decoded import decoded_twin
from tests.vllm.plans import DENSE_WIDTHS, EXPERT_WIDTHS, with_every_width

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM; run `make test-vllm-gpu`")]

# vLLM's kernels for M3 take only the real sizes of a head and of a block.
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 16, "num_key_value_heads": 1}
SIZES |= {"head_dim": 128, "rotary_dim": 64, "initializer_range": 1 / 16}
INDEXER = {"sparse_index_dim": 128, "sparse_num_index_heads": 1, "sparse_topk_blocks": 4, "sparse_block_size": 128}
PROMPT_LENGTHS = (700, 250, 40, 9, 3)  # the first has more blocks than the indexer keeps
# Small enough for several engines to share a GPU.
FLAGS = "--gpu-memory-utilization", "0.05", "--kv-cache-memory-bytes", str(2**28), "--max-num-seqs", "8"
FLAGS += "--max-num-batched-tokens", "512", "--max-logprobs", "-1", "--language-model-only"


def random_model(folder, family):
    """Untrained, with weights of unit gain. After a short training, the experts matter less than BF16's rounding."""
    sparse = tiny.m3_config()["text_config"]["sparse_attention_config"] | INDEXER
    config = {
        "m2": tiny.m2_config(**SIZES),
        "m3": tiny.m3_config(**SIZES, shared_intermediate_size=256, sparse_attention_config=sparse),
    }[family]
    tiny.build(folder, config, steps=0)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(THINKING_TOKENS))
    tokenizer.save_pretrained(folder)
    return folder


def quantized(source, family, format, scratch):
    """Beside integer experts, the other matrices are at 8 and 16 bits. Beside a trellis, all of them are packed."""
    dense_widths = DENSE_WIDTHS | {"head": 6} if format == "trellis" else {}
    return with_every_width(source, scratch, (1, 2) if family == "m3" else (0, 1), format, dense_widths, "cuda")


@torch.no_grad()
def logprobs(folder, sequences, dtype=torch.float32):
    model = tiny.load(folder)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        logits = [model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0] for tokens, _ in sequences]
    return torch.cat(logits).float().log_softmax(-1)


# By default vLLM compiles M2, and reads that graph back at the next start. It captures CUDA graphs of both families.
@pytest.mark.parametrize(
    ("family", "format", "mode"),
    [*product(("m2", "m3"), EXPERT_WIDTHS, ("eager", "default")), ("m2", "trellis", "restarted")],
)
def test_logprobs_match_transformers(tmp_path, monkeypatch, family, format, mode):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    source = random_model(tmp_path / "source", family)
    folder, file = quantized(source, family, format, tmp_path), tmp_path / "sequences.pt"
    flags = *FLAGS, *["--enforce-eager"] * (mode == "eager")
    for _ in range(1 + (mode == "restarted")):
        torch.save([tiny.windows(1, length, seed=length)[0].tolist() for length in PROMPT_LENGTHS], file)
        subprocess.run([sys.executable, "-m", "tests.vllm.gpu_engine", file, folder, *flags], check=True)
    sequences, counts, backends = torch.load(file)
    assert backends and not any("torch" in name or "humming" in name for name in backends)
    assert bool(counts["graphs"]) == (mode != "eager")
    assert bool(counts["compiled"]) == (mode == "default" and family == "m2")
    assert bool(counts["read back"]) == (mode == "restarted")

    twin = decoded_twin(source, folder)
    expected, found = logprobs(twin, sequences), torch.cat([rows for _, rows in sequences])
    errors, of_bf16, of_quantizing = (
        (each - expected).abs().mean(-1)
        for each in (found, logprobs(twin, sequences, torch.bfloat16), logprobs(source, sequences))
    )
    is_new = torch.cat([torch.arange(len(rows)) >= n for (_, rows), n in zip(sequences, PROMPT_LENGTHS, strict=True)])
    for phase, tokens in (("prompts", ~is_new), ("decoding", is_new)):
        # Not the worst tokens: at a near tie, rounding sends one to another expert or block.
        error, noise, loss = (each[tokens].quantile(0.8).item() for each in (errors, of_bf16, of_quantizing))
        print(f"{phase}: vLLM is off by {error:.4f}, transformers in BF16 by {noise:.4f}, the source by {loss:.4f}")
        assert error < min(2 * noise, loss / 5)
    assert errors.isfinite().all()
