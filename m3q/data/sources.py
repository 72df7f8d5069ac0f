"""From what the user named, or did not, to a sample of each source."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from m3q.configs.paths import user_path
from m3q.data import corpus, hub
from m3q.data.encoding import CHARS_PER_TOKEN
from m3q.data.excerpts import reply_chars
from m3q.data.files import SUFFIXES, data_files, read_rows, suffix_of
from m3q.data.hub import Dataset, DatasetError, parse_dataset
from m3q.data.rows import Chat, Row, parse_row
from m3q.data.windows import Request, Sample, draw
from m3q.errors import InputError

BUILTIN = "builtin"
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


def read_source(place: Path | Dataset) -> Iterator[Row | None]:
    """A source's rows in order."""
    if isinstance(place, Path):
        for path in _files(place):
            yield from read_rows(path)
        return
    if reason := hub.refusals({place.name})[place.name]:
        raise _unreadable(place, reason)
    try:
        yield from (parse_row(record, f"row {number}") for number, record in enumerate(hub.records(place), 1))
    except (DatasetError, InputError) as error:
        raise _unreadable(place, str(error).rstrip(".")) from None


def _files(place: Path) -> list[Path]:
    return data_files(place) if place.is_dir() else [place]


def _unreadable(dataset: Dataset, reason: str) -> InputError:
    return InputError(
        f"{dataset}: no such file or folder, and it cannot be read as a dataset: {reason}. "
        "Check the name (owner/name[:config][:split]) and your access, or give a local file."
    )


def named_samples(
    specs: Sequence[str], request: Request, counts: Counter[str], say: Callable[[str], None]
) -> list[Sample]:
    places: dict[Path | Dataset, Path | Dataset] = {}
    for place in (locate(spec) for spec in specs if spec != BUILTIN):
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
    if BUILTIN not in specs:
        return samples
    kinds = corpus.samples(request, counts)
    return [replace(sample, weight=sum(kind.weight for kind in kinds)) for sample in samples] + kinds


def default_samples(request: Request, counts: Counter[str], say: Callable[[str], None]) -> list[Sample]:
    say("Calibration: fetching the default mix of datasets.")
    samples, failed = _dataset_samples(DEFAULT_MIX, request, counts)
    lacks_most = 2 * sum(dataset.weight for dataset in failed) > sum(dataset.weight for dataset in DEFAULT_MIX)
    reason = Counter(failed.values()).most_common(1)[0][0] if failed else ""
    if lacks_most and request.count * request.length > corpus.WRITTEN_TOKENS:
        raise InputError(
            f"{'Most of the' if samples else 'The'} default calibration datasets are out of reach ({reason}), and the "
            f"built-in corpus is too small for {request.count} × {request.length} tokens. Restore access to the hub, "
            f"or give your own data with --calib. To use that corpus all the same, give --calib {BUILTIN}."
        )
    if not samples:
        say(f"Calibration: using the built-in corpus, as the default datasets are out of reach ({reason}).")
        return corpus.samples(request, counts)
    for dataset, reason in failed.items():
        say(f"Calibration: going on without {dataset} ({reason}).")
    if lacks_most:
        say("Calibration: most of the mix is missing, so the built-in corpus is added.")
        samples += corpus.samples(request, counts)
    return samples


def _dataset_samples(
    datasets: Sequence[Dataset], request: Request, counts: Counter[str]
) -> tuple[list[Sample], dict[Dataset, str]]:
    samples, failed = [], {}
    refusals = hub.refusals({dataset.name for dataset in datasets})
    for dataset in datasets:
        try:
            if refusals[dataset.name]:
                raise DatasetError(refusals[dataset.name])
            sample = draw(str(dataset), [_first_rows(dataset, request)], request, counts)
            if not sample.row_count:
                raise DatasetError("it is empty")
            samples.append(replace(sample, weight=dataset.weight))
        except (DatasetError, InputError) as error:
            failed[dataset] = str(error).rstrip(".")
    return samples, failed


def _first_rows(dataset: Dataset, request: Request) -> Iterator[Row | None]:
    """Twice what is kept, which allows for the fields that are not text."""
    left = 2 * request.chars
    for number, record in enumerate(hub.records(dataset), 1):
        yield (row := parse_row(record, f"row {number}"))
        size = min(
            len(json.dumps(record, ensure_ascii=False, default=lambda _: None)), request.length * CHARS_PER_TOKEN
        )
        # Most of a chat may be a prompt that every row repeats.
        left -= min(size, 4 * reply_chars(row)) if isinstance(row, Chat) else size
        if left <= 0:
            return
