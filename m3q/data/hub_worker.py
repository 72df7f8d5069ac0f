"""The child process that copies the first rows of some datasets into JSON Lines files.

`datasets` retries for minutes and leaves threads that block an exit, so it runs where it can be killed.
This file is run by its path, and imports nothing of m3q.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any


def open_split(name: str, config: str | None, split: str | None) -> Any:
    import datasets

    try:
        splits = datasets.load_dataset(name, config, streaming=True)
    except ValueError as error:
        if split or not config or "BuilderConfig" not in str(error):
            raise
        # In `owner/name:word`, the word may be a split.
        splits, split = datasets.load_dataset(name, streaming=True), config
        if split not in splits:
            raise
    if split is None:
        training = [name for name in splits if name.startswith("train")]
        split = min(training, key=len) if training else next(iter(splits)) if len(splits) == 1 else None
    if split not in splits:
        raise ValueError(f"name one of its splits: {', '.join(splits)}")
    return splits[split]


def copy(job: dict[str, Any], target: Path, chars: int, row_chars: int) -> None:
    try:
        rows = open_split(job["name"], job["config"], job["split"])
        if job["columns"]:
            rows = rows.select_columns(job["columns"])
        partial = target.with_suffix(".partial")
        with partial.open("w", encoding="utf-8", errors="replace", buffering=1) as out:
            for row in rows:
                line = json.dumps(row, ensure_ascii=False, default=lambda _: None)
                out.write(line + "\n")
                chars -= min(len(line), row_chars)
                if chars <= 0:
                    break
        # Only a finished copy is used, so that the rows never depend on the network's speed.
        partial.rename(target)
    except Exception as error:
        target.with_suffix(".error").write_text(str(error) or type(error).__name__, encoding="utf-8")


def main() -> None:
    import datasets

    order = json.loads(sys.argv[1])
    # Threads race to create and delete tqdm's lock unless it exists already.
    datasets.utils.tqdm.get_lock()
    threads = [
        threading.Thread(target=copy, args=(job, Path(job["target"]), order["chars"], order["row_chars"]))
        for job in order["jobs"]
    ]
    for thread in threads:
        thread.start()
    # The parent has the same deadline; this one ends a worker whose parent was killed.
    deadline = time.monotonic() + order["seconds"]
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    os._exit(0)


if __name__ == "__main__":
    main()
