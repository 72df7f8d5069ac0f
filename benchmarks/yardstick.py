"""The granite yardstick: run m3q on its calibration windows, or score checkpoints on its test texts."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import scoring
from benchmarks.texts import MODEL, calibration_windows, test_windows, write_windows
from benchmarks.watch import watch

PLAIN = "plain:"  # `plain:nvfp4` in place of a checkpoint is compressed-tensors' own rounding


def run(command: list[object], data: Path, flags: list[str]) -> None:
    windows = calibration_windows(AutoTokenizer.from_pretrained(MODEL), data)
    with tempfile.TemporaryDirectory() as scratch:
        rows = write_windows(Path(scratch) / "yardstick.jsonl", windows)
        done = watch(*command, "--effort", "standard", "--calib", rows, *flags)
    print(json.dumps({"wall_s": done.wall_s, "cpu_s": done.cpu_s, "host_gb": done.host_bytes / 1e9}))


def score(data: Path, checkpoints: list[str]) -> None:
    model, texts = scoring.load_source(MODEL), test_windows(AutoTokenizer.from_pretrained(MODEL), data)
    reference = {name: scoring.final_hidden(model, windows) for name, windows in texts.items()}
    for checkpoint in checkpoints:
        if checkpoint.startswith(PLAIN):
            scoring.swap_in_plain_rounding(model, checkpoint.removeprefix(PLAIN))
        else:
            scoring.swap_in(model, Path(checkpoint))
        scores = {
            name: round(scoring.mean_kl(model, reference[name], scoring.final_hidden(model, windows)), 4)
            for name, windows in texts.items()
        }
        print(json.dumps({"checkpoint": checkpoint, **scores}), flush=True)


ACTIONS = {
    "quantize": partial(run, ["quantize", MODEL, "--bits", 3.2, "--dense-bits", 16, "--fresh"]),
    "convert": partial(run, ["convert", MODEL, "--activations", "bf16"]),
    "score": score,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("action", choices=ACTIONS, help="followed by m3q's flags, or by checkpoints")
    parser.add_argument("--data", type=Path, required=True, help="folder with WikiText-2 and GSM8K")
    args, rest = parser.parse_known_args()
    ACTIONS[args.action](args.data, rest)


if __name__ == "__main__":
    main()
