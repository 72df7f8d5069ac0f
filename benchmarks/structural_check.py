"""`m3q verify --headers-only` on a full-size M3 with widths by expert, in sparse files."""

import json
import tempfile
from pathlib import Path

from benchmarks.generate import generate_packed, m3_config
from benchmarks.lossless import by_expert
from benchmarks.watch import watch
from m3q.checkpoint.reader import Checkpoint

LAYERS = 59  # all with experts, which gives as many tensors as the published 3.2-bit M3 has


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = generate_packed(Path(name), m3_config(LAYERS), by_expert, hollow=True)
        run = watch("verify", folder, "--headers-only")
        tensors = len(Checkpoint.open(folder).tensors)
    print(json.dumps({"tensors": tensors, "ok": run.result["ok"], "wall_s": run.wall_s, "cpu_s": run.cpu_s}))


if __name__ == "__main__":
    main()
