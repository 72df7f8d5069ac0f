"""Peak host memory of `m3q quantize` on a CPU, for a generated M2 with 2 layers and with 20."""

import json
import tempfile
from pathlib import Path

from benchmarks.generate import generate, m2_config, write_random_windows
from benchmarks.watch import watch

# A layer is 50 MB in F32, so that holding twenty would show beside the libraries' own 500 MB.
SIZES = {
    "hidden_size": 512,
    "intermediate_size": 256,
    "num_local_experts": 32,
    "num_experts_per_tok": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def peak_bytes(layers: int, *more_flags: object) -> int:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        source = generate(scratch / "source", m2_config(layers, **SIZES))
        windows = write_random_windows(scratch / "windows.jsonl", 16, 512, SIZES["vocab_size"])
        flags = "--bits", 3.2, "--device", "cpu", "--calib", windows, "-o", scratch / "output"
        return watch("quantize", source, *flags, *more_flags).host_bytes


if __name__ == "__main__":
    shallow, deep = peak_bytes(2), peak_bytes(20)
    print(json.dumps({"2_layers_mb": shallow / 1e6, "20_layers_mb": deep / 1e6, "ratio": deep / shallow}))
