"""`m3q convert --target vllm-native` on a generated M3 of real width, against `cp` of the same files."""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.generate import generate_packed, m3_config
from benchmarks.watch import Watched, watch
from m3q.checkpoint.reader import Checkpoint
from m3q.models.roles import Kind, Role

VOCABULARY = 16384  # the real one would make two copied tensors a third of so shallow a model


def by_expert(role: Role) -> int:
    """Becomes `autoround_mixed`: every tensor is copied."""
    return (2, 3, 3, 3, 4, 4)[role.expert % 6] if role.kind is Kind.EXPERT else 8


def by_layer(role: Role) -> int:
    """Becomes compressed-tensors: every expert is transposed."""
    return 3 if role.kind is Kind.EXPERT else 16


WIDTHS = {"expert": by_expert, "layer": by_layer}


def settle(source: Path, output: Path, cold: bool) -> None:
    """Give each contender the same start: an idle disk, and the source all in the page cache or all out of it."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    for path in source.iterdir():
        with path.open("rb") as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(1 << 24):
                pass


def one_round(source: Path, output: Path, cold: bool, other: Path | None) -> dict[str, float]:
    settle(source, output, cold)
    started = time.perf_counter()
    subprocess.run(["cp", "-r", "--reflink=never", source, output], check=True)
    copied = time.perf_counter() - started
    os.sync()  # m3q's files are on the disk when it returns, and cp's are not
    synced = time.perf_counter() - started

    def convert() -> Watched:
        settle(source, output, cold)
        os.environ["M3Q_CACHE"] = tempfile.mkdtemp(dir=output.parent)  # so that the source is hashed in every round
        return watch("convert", source, "--target", "vllm-native", "--no-link", "-o", output)

    run = convert()
    figures = {"cp_s": copied, "cp_and_sync_s": synced, "m3q_s": run.wall_s, "m3q_gib": run.host_bytes / 2**30}
    if other:
        with contextlib.chdir(other):
            figures["other_s"] = convert().wall_s
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mix", choices=WIDTHS, default="expert")
    parser.add_argument("--layers", type=int, default=4, help="about 3 GB each")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--warm", action="store_true", help="read the source from the page cache, not from the disk")
    parser.add_argument("--against", type=Path, help="a checkout of another commit, to time in the same rounds")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        source = generate_packed(Path(name) / "source", m3_config(args.layers, vocab_size=VOCABULARY), WIDTHS[args.mix])
        sizes = [spec.nbytes for spec in Checkpoint.open(source).specs.values()]
        rounds = [one_round(source, Path(name) / "output", not args.warm, args.against) for _ in range(args.repeats)]
    report = {key: statistics.median(figures[key] for figures in rounds) for key in rounds[0]}
    report |= {
        "ratio_to_cp": report["m3q_s"] / report["cp_s"],
        "ratio_to_cp_and_sync": report["m3q_s"] / report["cp_and_sync_s"],
        "gb": sum(sizes) / 1e9,
        "largest_tensor_gib": max(sizes) / 2**30,
    }
    print(json.dumps({key: round(value, 2) for key, value in report.items()}, indent=2))


if __name__ == "__main__":
    main()
