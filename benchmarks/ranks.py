"""One worker against several on granite's first layers, each with one thread: the time of each pass, and the KL."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import scoring
from benchmarks.texts import MODEL, calibration_windows, test_windows, write_windows
from benchmarks.watch import watch
from m3q.checkpoint.source import Source
from m3q.configs.progress import QUIET
from m3q.models.model import Model
from m3q.rehearsal.excerpt import write_excerpt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder with WikiText-2 and GSM8K")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as name:
        source, rows = Path(name, "source"), Path(name, "windows.jsonl")
        write_excerpt(Model.load(Source.locate(MODEL)), args.layers, source, QUIET)
        write_windows(rows, calibration_windows(tokenizer, args.data))
        results = {}
        for count in args.ranks:
            os.environ["OMP_NUM_THREADS"] = "1"
            flags = "--bits", 3.2, "--effort", "standard", "--calib", rows, "--devices", ",".join(["cpu"] * count)
            run = watch("quantize", source, *flags, "--fresh", "-o", Path(name, str(count)))
            tuning = run.time_of(f"Tuning: {args.layers}/") - run.time_of("Plan:")
            results[count] = {"whole_s": run.wall_s, "tuning_s": tuning}

        model, windows = scoring.load_source(str(source)), test_windows(tokenizer, args.data)["wiki"][:8]
        reference = scoring.final_hidden(model, windows)
        for count, times in results.items():
            scoring.swap_in(model, Path(name, str(count)))
            kl = scoring.mean_kl(model, reference, scoring.final_hidden(model, windows))
            speed = {f"{key[:-2]}_speed": results[args.ranks[0]][key] / value for key, value in times.items()}
            print(
                json.dumps(
                    {"ranks": count, **{key: round(value, 4) for key, value in (times | speed | {"kl": kl}).items()}}
                )
            )


if __name__ == "__main__":
    main()
