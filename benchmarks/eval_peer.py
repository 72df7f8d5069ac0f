"""granite's gsm8k through `m3q eval` and through stock `lm_eval --model hf`: the same replies, and the time of each."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path
from typing import Any

from benchmarks.texts import MODEL

COMPARED = ("prompt_hash", "resps", "filtered_resps", "exact_match")


def timed(module: str, *arguments: object) -> dict[str, float]:
    """The whole command, loading included."""

    def processor_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    used, started = processor_seconds(), time.perf_counter()
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], stdout=sys.stderr, check=True)
    return {"processor_s": processor_seconds() - used, "wall_s": time.perf_counter() - started}


def local_gsm8k(data: Path, scratch: Path) -> Path:
    """lm-eval's own task, with only the source of its rows changed."""
    splits = {split: str(data.resolve() / f"gsm8k-{split}.jsonl") for split in ("train", "test")}
    task = {"task": "gsm8k", "include": str(files("lm_eval") / "tasks/gsm8k/gsm8k.yaml")}
    task |= {"dataset_path": "json", "dataset_name": None}
    task |= {"dataset_kwargs": {"data_files": splits, "cache_dir": str(scratch / "arrow")}}
    (path := scratch / "gsm8k.yaml").write_text(json.dumps(task))
    return path


def samples_in(folder: Path) -> dict[tuple[int, str], dict[str, Any]]:
    (log,) = folder.rglob("samples_gsm8k*.jsonl")
    return {(row["doc_id"], row["filter"]): row for row in map(json.loads, log.read_bytes().splitlines())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with gsm8k-{train,test}.jsonl")
    parser.add_argument("--limit", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=20, help="lm-eval's")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["M3Q_CACHE"] = str(scratch / "cache")
        common = "--limit", args.limit, "--device", "cpu"
        own = "--tasks", "gsm8k", "--data", args.data, "--num-fewshot", 1, "--reference", "none", "-o", scratch / "m3q"
        stock = "--model", "hf", "--model_args", f"pretrained={MODEL},dtype=float32", "--batch_size", args.batch_size
        stock += "--tasks", local_gsm8k(args.data, scratch), "--num_fewshot", 1, "--apply_chat_template"
        times = {
            "m3q": timed("m3q", "eval", MODEL, *own, *common),
            "lm_eval": timed("lm_eval", *stock, *common, "--log_samples", "--output_path", scratch / "lm_eval"),
        }
        logs = {side: samples_in(scratch / side) for side in times}
    ours, theirs = logs.values()
    differing = {key[0] for key, row in theirs.items() if any(ours[key][field] != row[field] for field in COMPARED)}
    result: dict[str, Any] = {"problems": len({number for number, _ in theirs}), "differing": sorted(differing)}
    for side, log in logs.items():
        marks = [(kind, row["exact_match"]) for (_, kind), row in log.items()]
        result[side] = times[side] | {kind: sum(mark for k, mark in marks if k == kind) for kind in dict(marks)}
    result["speed_ratio"] = {key: times["lm_eval"][key] / seconds for key, seconds in times["m3q"].items()}
    print(json.dumps(result))
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
