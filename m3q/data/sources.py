"""From what the user named, or did not, to a sample of each source."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from m3q.configs.paths import user_path
from m3q.data.corpus import corpus_samples
from m3q.data.files import SUFFIXES, data_files, read_rows, suffix_of
from m3q.data.hub import Dataset, fetch, parse_dataset
from m3q.data.rows import Row
from m3q.data.sampling import CHARS_PER_TOKEN, Request, Sample, draw
from m3q.errors import InputError

DEFAULT_MIX = (
    Dataset("HuggingFaceFW/fineweb-edu", "sample-10BT", "train", ("text",), weight=8),
    Dataset("HuggingFaceH4/ultrachat_200k", None, "train_sft", ("messages",), weight=4),
    Dataset("open-r1/OpenR1-Math-220k", "default", "train", ("messages",), weight=5),
    Dataset("codeparrot/codeparrot-clean-valid", None, "train", ("content",), weight=3),
    Dataset("ise-uiuc/Magicoder-OSS-Instruct-75K", None, "train", ("problem", "solution"), weight=3),
    Dataset("NousResearch/hermes-function-calling-v1", "func_calling", "train", ("conversations",), weight=3),
    Dataset("wikimedia/wikipedia", "20231101.zh", "train", ("text",), weight=2),
    Dataset("wikimedia/wikipedia", "20231101.ja", "train", ("text",)),
    Dataset("wikimedia/wikipedia", "20231101.es", "train", ("text",)),
    Dataset("wikimedia/wikipedia", "20231101.fr", "train", ("text",)),
    Dataset("wikimedia/wikipedia", "20231101.ru", "train", ("text",)),
)


def locate(spec: str) -> Path | Dataset:
    """A file, a folder or a dataset. What looks like a path is never looked for on the hub."""
    path = user_path(spec)
    try:
        if spec and path.exists():
            return path
        looks_local = suffix_of(path) in SUFFIXES or (len(path.parts) > 1 and path.parent.is_dir())
    except OSError as error:
        raise InputError(f"{spec[:200]} cannot be read: {error.strerror}. Check the path.") from None
    if not looks_local and (dataset := parse_dataset(spec)):
        return dataset
    if address := re.match(r"\w+:/", spec):  # the rest may hold a password
        raise InputError(f"{address[0]}/… is an address. Download the file, or name the dataset as owner/name.")
    raise InputError(
        f"{spec or repr(spec)}: no such file or folder. Check the path; a dataset is named owner/name[:config][:split]."
    )


def first_rows(spec: str, tokens: int) -> Iterator[Row | None]:
    """A source's rows in order. Of a dataset, only enough are fetched to give that many tokens."""
    place = locate(spec)
    if isinstance(place, Path):
        for path in _files(place):
            yield from read_rows(path)
        return
    with TemporaryDirectory(prefix="m3q-text-") as folder:
        chars = 2 * tokens * CHARS_PER_TOKEN
        if isinstance(outcome := fetch([place], Path(folder), chars, chars)[place], str):
            raise _unreadable(place, outcome)
        try:
            yield from read_rows(outcome)
        except InputError as error:
            raise _unreadable(place, _row_fault(error, outcome)) from None


def _files(place: Path) -> list[Path]:
    return data_files(place) if place.is_dir() else [place]


def _unreadable(dataset: Dataset, reason: str) -> InputError:
    return InputError(
        f"{dataset}: no such file or folder, and it cannot be read as a dataset: {reason}. "
        "Check the name (owner/name[:config][:split]) and your access, or give a local file."
    )


def _row_fault(error: InputError, copy: Path) -> str:
    return str(error).replace(f"{copy}, line", "row").rstrip(".")


def named_samples(
    specs: Sequence[str], request: Request, counts: Counter[str], say: Callable[[str], None]
) -> list[Sample]:
    places: dict[Path | Dataset, Path | Dataset] = {}
    for place in map(locate, specs):
        # A source named twice is read once: nothing is repeated.
        places.setdefault(place.resolve() if isinstance(place, Path) else place, place)

    samples = []
    for place in places.values():
        if isinstance(place, Path):
            # About a window of prose, so that most windows hold unbroken text.
            rows = [read_rows(path, passage_chars=5 * request.length) for path in _files(place)]
            sample = draw(Path(os.path.abspath(place)).name, rows, request, counts)  # noqa: PTH100 (keeps links)
        else:
            fetched, failed = _dataset_samples([place], request, counts)
            if failed:
                raise _unreadable(place, failed[place])
            sample = fetched[0]
        if not sample.row_count:
            raise InputError(f"{place} is empty. Give a source with text, or leave out --calib for the default.")
        if sample.partial:
            say(f"Calibration: {sample.name} is large; sampling from its first {sample.row_count:,} rows.")
        samples.append(sample)
    return samples


def default_samples(request: Request, counts: Counter[str], say: Callable[[str], None]) -> list[Sample]:
    say("Calibration: fetching the default mix of datasets.")
    samples, failed = _dataset_samples(DEFAULT_MIX, request, counts)
    if not samples:
        reason = Counter(failed.values()).most_common(1)[0][0]
        say(f"Calibration: using the built-in corpus, as the default datasets are out of reach ({reason}).")
        return corpus_samples(request, counts)
    for dataset, reason in failed.items():
        say(f"Calibration: going on without {dataset} ({reason}).")
    if 2 * sum(dataset.weight for dataset in failed) > sum(dataset.weight for dataset in DEFAULT_MIX):
        say("Calibration: most of the mix is missing, so the built-in corpus is added.")
        samples += corpus_samples(request, counts)
    return samples


def _dataset_samples(
    datasets: Sequence[Dataset], request: Request, counts: Counter[str]
) -> tuple[list[Sample], dict[Dataset, str]]:
    samples, failed = [], {}
    with TemporaryDirectory(prefix="m3q-calibration-") as folder:
        # Twice what is kept, which allows for the fields that are not text.
        fetched = fetch(datasets, Path(folder), 2 * request.chars, request.length * CHARS_PER_TOKEN)
        for dataset, outcome in fetched.items():
            if isinstance(outcome, str):
                failed[dataset] = outcome
                continue
            try:
                sample = draw(str(dataset), [read_rows(outcome)], request, counts)
            except InputError as error:
                failed[dataset] = _row_fault(error, outcome)
                continue
            if sample.row_count:
                samples.append(replace(sample, weight=dataset.weight))
            else:
                failed[dataset] = "it is empty"
    return samples, failed
