"""One worker against several on granite's first layers, each with one thread: the time of each pass, and the KL."""

import argparse
import json
import os
import tempfile
from itertools import product
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import scoring
from benchmarks.texts import MODEL, calibration_windows, test_windows, write_windows
from benchmarks.watch import watch
from m3q.checkpoint.side_files import SideFiles
from m3q.checkpoint.source import Source
from m3q.configs.progress import QUIET
from m3q.models.model import Model
from m3q.rehearse import write_excerpt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder with WikiText-2 and GSM8K")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seeds", type=int, default=1, help="several show how far the KL moves by chance")
    args, flags = parser.parse_known_args()  # the rest go to m3q
    tokenizer, os.environ["OMP_NUM_THREADS"] = AutoTokenizer.from_pretrained(MODEL), "1"
    with tempfile.TemporaryDirectory() as name:
        source, output = Path(name, "source"), Path(name, "output")
        whole = Source.locate(MODEL)
        write_excerpt(Model.load(whole), SideFiles(whole.folder), args.layers, source, QUIET)
        rows = write_windows(Path(name, "windows.jsonl"), calibration_windows(tokenizer, args.data))
        model, windows = scoring.load_source(str(source)), test_windows(tokenizer, args.data)["wiki"][:8]
        reference = scoring.final_hidden(model, windows)
        common = "--bits", 3.2, "--effort", "standard", "--calib", rows, "--fresh", "--overwrite", "-o", output, *flags
        for seed, count in product(range(args.seeds), args.ranks):
            run = watch("quantize", source, *common, "--seed", seed, "--devices", ",".join(["cpu"] * count))
            scoring.swap_in(model, output)
            found = scoring.final_hidden(model, windows)
            figures = {
                "whole_s": run.wall_s,
                "tuning_s": run.time_of(f"Tuning: {args.layers}/") - run.time_of("Plan:"),
                "kl": scoring.mean_kl(model, reference, found),
                "output_error": ((found.hidden - reference.hidden).norm(dim=-1) / reference.hidden.norm(dim=-1))
                .mean()
                .item(),
            }
            print(json.dumps({"seed": seed, "ranks": count} | {key: round(value, 5) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
