"""Quantize granite's experts with auto-round's own mixed scheme: the yardstick's peer."""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.texts import MODEL, WINDOW, calibration_windows

# AutoScheme averages over the untouched attention too; this asks for 3.2 bits on the experts.
AVERAGE_BITS = 4.407


def main() -> None:
    from auto_round import AutoRound, AutoScheme

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder with WikiText-2 and GSM8K")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    windows = calibration_windows(tokenizer, args.data)
    # With AutoScheme the peer reads only text files, and drops rows that tokenize short of a window.
    rows = [tokenizer.decode(window) + " . . . . . . . ." for window in windows]
    text_file = args.output / "calibration.json"
    text_file.write_text(json.dumps(rows))

    wall, cpu = time.perf_counter(), time.process_time()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    scheme = AutoScheme(
        avg_bits=AVERAGE_BITS,
        options=["W2A16", "W3A16", "W4A16"],
        ignore_scale_zp_bits=True,
        enable_torch_compile=False,
    )
    attention = {
        name: {"bits": 16} for name, _ in model.named_modules() if name.endswith("_proj") and "self_attn" in name
    }
    peer = AutoRound(
        model,
        tokenizer,
        scheme=scheme,
        layer_config=attention,
        dataset=str(text_file),
        iters=50,
        batch_size=4,
        nsamples=len(windows),
        seqlen=WINDOW,
        device_map="cpu",
        amp=False,
        enable_torch_compile=False,
    )
    peer.quantize_and_save(str(args.output), format="auto_round:auto_gptq")
    timing = {
        "wall_s": time.perf_counter() - wall,
        "cpu_s": time.process_time() - cpu,
        "threads": torch.get_num_threads(),
    }
    (args.output / "timing.json").write_text(json.dumps(timing))
    print(timing)


if __name__ == "__main__":
    main()
