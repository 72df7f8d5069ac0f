"""From the sources that the user named, or the default mix, to calibration windows and a summary of them."""

import hashlib
import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from m3q.configs.units import user_path
from m3q.data import corpus, hub, overlap
from m3q.data.encoding import CHARS_PER_TOKEN, ROLES, Encoder
from m3q.data.excerpts import reply_chars
from m3q.data.files import SUFFIXES, data_files, read_rows, suffix_of
from m3q.data.hub import Dataset, DatasetError, parse_dataset
from m3q.data.rows import Chat, Row, parse_row
from m3q.data.windows import Request, Sample, Supply, draw, pack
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
MIN_WINDOW = 32
# Finished windows are someone's deliberate choice, so without --samples all are used, up to this many.
MAX_READY_WINDOWS = 512
# A longer row of ids is a tokenized corpus, not a window.
MAX_READY_LENGTH = 32_768
_COUNTS = ("rows", "blank", "used", "packed", "templated", "plain", "cut")


@dataclass(frozen=True)
class CalibrationSet:
    windows: np.ndarray  # int64 [count, length], no padding
    digest: str  # sha256 over shape and ids
    sources: tuple[str, ...]  # file base names, dataset ids, or "built-in corpus"
    counts: dict[str, int]
    source_fingerprint: dict[str, Any] = field(default_factory=dict)  # of the rows drawn from the user's sources

    def describe(self) -> dict[str, Any]:
        """The manifest's `calibration`."""
        samples, seq_len = self.windows.shape
        fingerprint = {"tokens": overlap.sketch(overlap.window_hashes(self.windows)), **self.source_fingerprint}
        about = {"samples": samples, "seq_len": seq_len, "counts": self.counts, "fingerprint": fingerprint}
        return {"digest": self.digest, "sources": list(self.sources), **about}


def load_calibration(
    sources: Sequence[str],
    *,
    load_tokenizer: Callable[[], Any],
    vocab_size: int,
    samples: int | None,
    seq_len: int | None,
    default_samples: int,
    default_seq_len: int,
    seed: int,
    say: Callable[[str], None],
) -> CalibrationSet:
    """Windows of token ids from `sources`, or from the default mix. `samples` and `seq_len` are the flags."""
    count, length = samples or default_samples, seq_len or default_seq_len
    request = Request(count, length, samples or max(count, MAX_READY_WINDOWS), vocab_size, seed)
    counts = Counter(dict.fromkeys(_COUNTS, 0))
    drawn = _named_samples(sources, request, counts, say) if sources else _default_samples(request, counts, say)

    ready = _ready_length(drawn)
    if ready and (seq_len == ready or (seq_len is None and MIN_WINDOW <= ready <= MAX_READY_LENGTH)):
        length = ready
        count = samples or min(sum(len(sample.ready) for sample in drawn), request.ready_count)
    encoder = Encoder(load_tokenizer, vocab_size, counts)
    supplies = [Supply(sample, encoder, count, length, counts) for sample in drawn]
    tokens, used = pack(supplies, count, length, seed)
    if not len(tokens):
        tokens, used = _one_short_window(supplies, seq_len), supplies
        say(f"Calibration: the data is less than one window of {length}; using one of {tokens.shape[1]} tokens.")
    elif len(tokens) < count:
        say(f"Calibration: the data fills only {len(tokens)} of the {count} windows asked for.")
    windows, by_role = tokens[..., 0].copy(), np.bincount(tokens[..., 1].ravel(), minlength=len(ROLES))
    if by_role[1:].any():
        counts.update({f"{role}_tokens": int(total) for role, total in zip(ROLES, by_role, strict=True)})

    names = tuple(dict.fromkeys(supply.sample.name for supply in used))
    if unused := [name for name in dict.fromkeys(sample.name for sample in drawn) if name not in names]:
        say(f"Calibration: no window was left for {', '.join(unused)}.")
    if counts["plain"]:
        cause = "the chat template refuses them" if encoder.template.exists else "there is no chat template"
        say(f"Calibration: {counts['plain']:,} chat rows are written as plain text, as {cause}.")
    say(_summary(windows, names, counts))
    return CalibrationSet(windows, _digest(windows), names, dict(counts), _fingerprint(sources, drawn))


def locate(spec: str) -> Path | Dataset:
    """Resolve a file, a folder or a dataset. What looks like a path is never looked for on the hub."""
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


def _named_samples(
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


def _default_samples(request: Request, counts: Counter[str], say: Callable[[str], None]) -> list[Sample]:
    say("Calibration: fetching the default mix of datasets.")
    half = sum(dataset.weight for dataset in DEFAULT_MIX) / 2
    needs_half = request.count * request.length > corpus.WRITTEN_TOKENS
    samples, failed = _dataset_samples(DEFAULT_MIX, request, counts, half if needs_half else math.inf)
    lacks_most = sum(dataset.weight for dataset in failed) > half
    reason = Counter(failed.values()).most_common(1)[0][0] if failed else ""
    if lacks_most and needs_half:
        raise InputError(
            f"{'The' if len(failed) == len(DEFAULT_MIX) else 'Most of the'} default calibration datasets are out of "
            f"reach ({reason}), and the built-in corpus is too small for {request.count} × {request.length} tokens. "
            "Give text or chats like those that the model will see, as in --calib chats.jsonl, or restore access to "
            f"the hub. To use that corpus all the same, give --calib {BUILTIN}."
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
    datasets: Sequence[Dataset], request: Request, counts: Counter[str], may_lack: float = math.inf
) -> tuple[list[Sample], dict[Dataset, str]]:
    """Also returns why the others failed. It fetches no more once those weigh over `may_lack`."""
    refusals = hub.refusals({dataset.name for dataset in datasets})
    samples, failed = [], {dataset: reason for dataset in datasets if (reason := refusals[dataset.name])}
    for dataset in datasets:
        if dataset in failed or sum(each.weight for each in failed) > may_lack:
            continue
        try:
            sample = draw(str(dataset), [_first_rows(dataset, request)], request, counts)
            if not sample.row_count:
                raise DatasetError("it is empty")
            samples.append(replace(sample, weight=dataset.weight))
        except (DatasetError, InputError) as error:
            failed[dataset] = str(error).rstrip(".")
    return samples, {dataset: failed[dataset] for dataset in datasets if dataset in failed}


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


def _fingerprint(sources: Sequence[str], drawn: Sequence[Sample]) -> dict[str, Any]:
    places = [locate(spec) for spec in sources if spec != BUILTIN]
    if not places:
        return {}
    rows = (row for sample in drawn if sample.row_count for _, row in sample.rows)
    openings = [overlap.opening(read_source(place)) for place in places if isinstance(place, Path)]
    return {"rows": overlap.sketch(overlap.row_hashes(rows)), "openings": openings}


def _ready_length(drawn: Sequence[Sample]) -> int:
    """The length of the rows if all are token ids of one length, or else 0."""
    lengths = {len(sample.ready[0].ids) if sample.ready else 0 for sample in drawn}
    return lengths.pop() if len(lengths) == 1 else 0


def _one_short_window(supplies: Sequence[Supply], seq_len: int | None) -> np.ndarray:
    # Packing has passed every source's tokens on to the last one standing.
    ids = max((supply.stream() for supply in supplies), key=len)
    names = ", ".join(supply.sample.name for supply in supplies)
    if len(ids) < MIN_WINDOW:
        raise InputError(
            f"{names}: {len(ids)} tokens are too few to calibrate on (the least is {MIN_WINDOW}). "
            "Give more text, or leave out --calib for the default."
        )
    if seq_len is not None:
        raise InputError(
            f"{names}: {len(ids)} tokens do not fill one window of --seq-len {seq_len}. "
            "Give more text, or lower --seq-len or leave it out."
        )
    return ids[None]


def _summary(windows: np.ndarray, names: Sequence[str], counts: Counter[str]) -> str:
    shares = [f"{total / windows.size:.0%} {role}" for role in ROLES if (total := counts[f"{role}_tokens"])]
    return (
        f"Calibration: {len(windows)} × {windows.shape[1]} tokens from {', '.join(names)}. "
        f"Rows: {counts['rows']:,} read, {counts['blank']:,} blank skipped, {counts['used']:,} used "
        f"({counts['packed']:,} packed, {counts['templated']:,} templated, {counts['cut']:,} cut)."
    ) + (f" Tokens by role: {', '.join(shares)}." if shares else "")


def _digest(windows: np.ndarray) -> str:
    shape = np.array(windows.shape, dtype="<i8")
    return hashlib.sha256(shape.tobytes() + windows.astype("<i8").tobytes()).hexdigest()
