"""Hash the tensors of tiny models through every target and effort, to show that a change to the code alters none.

The first run records the hashes in FOLDER, with the models. Later runs compare, and exit with 1 on a difference.
Rounding depends on the processor and the libraries, so hashes are never compared between machines.
"""

import argparse
import hashlib
import json
import os
import sys
import tempfile
from pathlib import Path

import torch

from m3q import api
from tests import runs, tiny

FAMILIES = ("m2", "m3", "granite")
EFFORTS = ("rtn", "fast", "standard", "best")
# The name of each case, to the case that it starts from and its settings.
CASES: dict[str, tuple[str, dict]] = {
    **{f"int-{effort}": ("source", {"bits": 3.2, "effort": effort}) for effort in EFFORTS},
    "int-no-data": ("source", {"bits": 2.6, "effort": "rtn", "calib": None, "group_size": 32}),
    "int-by-layer": ("source", {"bits": 3.5, "mix": "layer", "dense_bits": 4, "effort": "fast"}),
    "int-stock": ("source", {"bits": 3.5, "mix": "layer", "dense_bits": 16, "effort": "rtn"}),
    **{
        f"{target}-of-{start}": (start, {"target": target})
        for target in ("vllm-native", "bf16")
        for start in ("source", "int-standard", "int-stock")
    },
    **{
        f"{target}-{effort}": ("source", {"target": target, "effort": effort})
        for target in ("nvfp4", "mxfp4")
        for effort in EFFORTS
    },
    "nvfp4-no-data": ("int-rtn", {"target": "nvfp4", "effort": "rtn", "calib": None}),
    "nvfp4-options": (
        "source",
        {"target": "nvfp4", "dialect": "compressed-tensors", "dense_format": "mxfp8", "router_dtype": "bf16"},
    ),
    "nvfp4-kept": ("adopted", {"target": "nvfp4", "dialect": "compressed-tensors"}),
    "bf16-of-nvfp4": ("nvfp4-options", {"target": "bf16"}),
    "vllm-native-of-mxfp4": ("mxfp4-fast", {"target": "vllm-native"}),
}


def hash_of(folder: Path) -> str:
    total = hashlib.sha256()
    for name, tensor in sorted(tiny.read(folder).items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        total.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()[:16]


def hashes(source: Path, scratch: Path) -> dict[str, str]:
    made, found = {"source": source}, {}
    data = {"calib": runs.windows_file(source.parent), "samples": 4, "device": "cpu"}
    for name, (start, settings) in CASES.items():
        if start == "adopted":  # with no manifest to lead back to the original
            made[start] = runs.edited(made["nvfp4-fast"], scratch / start)
        run = api.convert if "target" in settings else api.quantize
        is_lossless = settings.get("target") in ("vllm-native", "bf16")
        made[name] = Path(run(made[start], output=scratch / name, **({} if is_lossless else data) | settings)["output"])
        found[name] = hash_of(made[name])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--families", nargs="+", default=FAMILIES)
    args, differing, count = parser.parse_args(), [], 0
    torch.set_num_threads(1)
    for family in args.families:
        source, record = args.folder / family, args.folder / f"{family}.json"
        if not source.exists():
            tiny.build(source, getattr(tiny, f"{family}_config")())
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["M3Q_CACHE"] = scratch
            found = hashes(source, Path(scratch))
        if not record.exists():
            record.write_text(json.dumps(found, indent=2))
            continue
        recorded, count = json.loads(record.read_text()), count + len(found)
        differing += [f"{family}: {name}" for name in found if found[name] != recorded[name]]
    print(*differing, f"{count - len(differing)} of {count} compared outputs are equal.", sep="\n")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
