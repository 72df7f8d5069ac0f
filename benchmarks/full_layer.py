"""Time and GPU memory of `m3q quantize` for each real-size layer, at `standard` with 128×2048 tokens."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.generate import CONFIGS, write_random_windows
from benchmarks.watch import watch
from m3q.configs.manifest import MANIFEST_FILE, Manifest

LAYERS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=CONFIGS)
    parser.add_argument("--source", type=Path, help="a checkpoint that benchmarks.generate wrote earlier")
    args, flags = parser.parse_known_args()  # the rest go to m3q
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        source = args.source or scratch / "source"
        if not args.source:  # in its own process, which gives the GPU back
            subprocess.run([sys.executable, "-m", "benchmarks.generate", args.family, source], check=True)
        windows = write_random_windows(scratch / "windows.jsonl", 128, 2048)
        run = watch(
            "quantize",
            source,
            "--bits",
            3.2,
            "--calib",
            windows,
            "-o",
            scratch / "output",
            "--debug",
            "--fresh",
            *flags,
            gpu=True,
        )
        layer = Manifest.load(scratch / "output" / MANIFEST_FILE).layers["1"]

    report = {
        "whole_command_s": run.wall_s,
        # Start-up, the head, compiling and the last write happen once, but are counted here: an upper bound.
        "whole_command_s_per_layer": run.wall_s / LAYERS,
        **{
            f"second_layer_{stage}_s": run.time_of(f"{title}: 2/") - run.time_of(f"{title}: 1/")
            for stage, title in (
                ("forward", "Measuring, forward"),
                ("backward", "Measuring, backward"),
                ("tuning", "Tuning"),
            )
        },
        "gpu_gib": run.gpu_bytes / 2**30,
        "host_gib": run.host_bytes / 2**30,
        "expert_bits": run.result["expert_bits"],
        **{key: sum(layer[key]) / len(layer[key]) for key in ("output_error_before_descent", "output_error")},
    }
    print(json.dumps({key: round(value, 4) for key, value in report.items()}, indent=2))


if __name__ == "__main__":
    main()
