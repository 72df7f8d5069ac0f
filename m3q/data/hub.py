"""Fetching the first rows of hub datasets, under deadlines that hold whatever the network does."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

PROBE_SECONDS = 5.0  # for the hub to say that a dataset exists
STALL_SECONDS = 60.0  # with no new row from any dataset
FETCH_SECONDS = 600.0

_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:/]*))?(?::([\w.-]+))?")
_SECRET = re.compile(r"\w+://\S+|hf_\w{8,}")


@dataclass(frozen=True)
class Dataset:
    name: str
    config: str | None = None
    split: str | None = None
    columns: tuple[str, ...] = ()
    weight: float = 1.0

    def __str__(self) -> str:
        return f"{self.name}:{self.config or ''}:{self.split or ''}".rstrip(":")


def parse_dataset(spec: str) -> Dataset | None:
    match = _ID.fullmatch(spec)
    return Dataset(match[1], match[2] or None, match[3]) if match else None


def fetch(datasets: Sequence[Dataset], folder: Path, chars: int, row_chars: int) -> dict[Dataset, Path | str]:
    """For each dataset, a JSON Lines file in `folder`, or the reason why there is none."""
    if reason := unusable():
        return dict.fromkeys(datasets, reason)
    refusals = probe({dataset.name for dataset in datasets})
    targets = {
        dataset: folder / f"{index}.jsonl" for index, dataset in enumerate(datasets) if not refusals[dataset.name]
    }
    unfinished = _download(targets, folder, chars, row_chars) if targets else ""
    return {dataset: refusals[dataset.name] or _outcome(targets[dataset], unfinished) for dataset in datasets}


def unusable() -> str:
    for variable in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        if os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE"):
            return f"{variable} is set"
    return "" if importlib.util.find_spec("datasets") else "the datasets package is not installed"


def probe(names: set[str]) -> dict[str, str]:
    """Why each dataset cannot be had, or "" if it can."""
    from huggingface_hub import HfApi

    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
    refusals = dict.fromkeys(names, f"the hub did not answer within {PROBE_SECONDS:g} s")

    def ask(name: str) -> None:
        try:
            api.dataset_info(name, expand=["sha"], timeout=2 * PROBE_SECONDS)
            refusals[name] = ""
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            refusals[name] = f"the hub answered HTTP {status}" if status else "the hub cannot be reached"

    # A socket timeout bounds neither a name look-up nor a trickling reply. Abandoned daemon threads do.
    threads = [threading.Thread(target=ask, args=(name,), daemon=True) for name in names]
    deadline = time.monotonic() + PROBE_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return dict(refusals)


def _download(targets: dict[Dataset, Path], folder: Path, chars: int, row_chars: int) -> str:
    """Run the worker. Returns what to say of any dataset that it left unfinished."""
    jobs = [asdict(dataset) | {"target": str(target)} for dataset, target in targets.items()]
    order = {"jobs": jobs, "chars": chars, "row_chars": row_chars, "seconds": FETCH_SECONDS}
    worker = subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("hub_worker.py")), json.dumps(order)],
        env=os.environ | {"USE_TORCH": "0"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    started = moved = time.monotonic()
    written = 0
    try:
        while worker.poll() is None:
            time.sleep(0.1)
            now = time.monotonic()
            with suppress(FileNotFoundError):  # a file was renamed under us
                if (size := sum(path.stat().st_size for path in folder.iterdir())) != written:
                    written, moved = size, now
            if now - moved > STALL_SECONDS or now - started > FETCH_SECONDS:
                return f"the download was given up after {now - started:.0f} s"
        return f"the download ended early, with status {worker.returncode}"
    finally:
        worker.kill()
        worker.wait()


def _outcome(target: Path, unfinished: str) -> Path | str:
    if target.exists():
        return target
    error = target.with_suffix(".error")
    if not error.exists():
        return unfinished
    # Addresses can carry credentials, and this text goes to the terminal and to logs.
    text = _SECRET.sub("...", " ".join(error.read_text(encoding="utf-8").split()))
    return "".join(filter(str.isprintable, text))[:300].rstrip(".") or unfinished
