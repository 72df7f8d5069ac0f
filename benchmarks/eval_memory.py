"""Peak host memory of `m3q eval --tasks kl` on a CPU, for a generated M2: with more layers, and with more tokens."""

import json
import os
import tempfile
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from benchmarks.generate import generate, m2_config, write_random_windows
from benchmarks.host_memory import SIZES
from benchmarks.texts import WINDOW
from benchmarks.watch import watch

VOCABULARY = 32_768  # one model's logits for 16 windows are then 1.1 GB, which would show
CASES = ((2, 2), (20, 2), (2, 16))  # layers and windows


def peak_bytes(layers: int, count: int) -> int:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["M3Q_CACHE"] = str(scratch / "cache")
        source = generate(scratch / "source", m2_config(layers, **SIZES | {"vocab_size": VOCABULARY}))
        Tokenizer(WordLevel({"end": 0}, "end")).save(str(source / "tokenizer.json"))
        watch("quantize", source, "--bits", 3, "--effort", "rtn", "--device", "cpu", "-o", scratch / "rounded")
        text = write_random_windows(scratch / "windows.jsonl", 1, count * WINDOW, VOCABULARY)
        flags = "--text", text, "--limit", count, "--seq-len", WINDOW, "--device", "cpu", "-o", scratch / "report"
        return watch("eval", scratch / "rounded", "--tasks", "kl", *flags).host_bytes


if __name__ == "__main__":
    peaks = {f"{layers}_layers_{count * WINDOW}_tokens_mb": peak_bytes(layers, count) / 1e6 for layers, count in CASES}
    print(json.dumps(peaks))
