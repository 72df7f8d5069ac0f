"""The rows of hub datasets, streamed by `datasets`."""

import gc
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

PROBE_SECONDS = 5.0  # for the hub to say that a dataset exists
# By itself, `datasets` tries a failed read 20 times, which takes minutes for each dataset.
_TRIES = 3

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


class DatasetError(Exception):
    """Why a dataset cannot be read."""


def refusals(names: set[str]) -> dict[str, str]:
    """Why each dataset cannot be had, or "" if it can."""
    for variable in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        if os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE"):
            return dict.fromkeys(names, f"{variable} is set")
    return _probe(names)


def _probe(names: set[str]) -> dict[str, str]:
    from huggingface_hub import HfApi

    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
    reasons = dict.fromkeys(names, f"the hub did not answer within {PROBE_SECONDS:g} s")

    def ask(name: str) -> None:
        try:
            api.dataset_info(name, expand=["sha"], timeout=2 * PROBE_SECONDS)
            reasons[name] = ""
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            reasons[name] = f"the hub answered HTTP {status}" if status else "the hub cannot be reached"

    # A socket timeout bounds neither a name look-up nor a trickling reply. Abandoned daemon threads do.
    threads = [threading.Thread(target=ask, args=(name,), daemon=True) for name in names]
    deadline = time.monotonic() + PROBE_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return dict(reasons)


def records(dataset: Dataset) -> Iterator[Any]:
    import datasets

    try:
        with patch.multiple(datasets.config, STREAMING_READ_MAX_RETRIES=_TRIES, STREAMING_OPEN_MAX_RETRIES=_TRIES):
            rows = _split(dataset.name, dataset.config, dataset.split)
            with closing(iter(rows.select_columns(list(dataset.columns)) if dataset.columns else rows)) as stream:
                yield from stream
    except Exception as error:  # the hub's, the network's and the parser's own
        # Addresses can carry credentials, and this text goes to the terminal and to logs.
        text = "".join(filter(str.isprintable, _SECRET.sub("...", " ".join(str(error).split()))))
        raise DatasetError(text[:300].rstrip(".") or type(error).__name__) from None
    finally:
        gc.collect()  # a Parquet reader that lives until Python exits can block that exit


def _split(name: str, config: str | None, split: str | None) -> Any:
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
