"""Sources in, windows out, and a line to the user for whatever differs from what was asked."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from m3q.data import sources as data
from m3q.data.encoding import Encoder
from m3q.data.packing import Supply, pack
from m3q.data.sampling import Request, Sample
from m3q.errors import InputError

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

    def describe(self) -> dict[str, Any]:
        """The manifest's `calibration`. With the windows, it is also what a work folder keeps."""
        samples, seq_len = self.windows.shape
        shape = {"samples": samples, "seq_len": seq_len}
        return {"digest": self.digest, "sources": list(self.sources), **shape, "counts": self.counts}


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
    drawn = data.named_samples(sources, request, counts, say) if sources else data.default_samples(request, counts, say)

    ready = _ready_length(drawn)
    if ready and (seq_len == ready or (seq_len is None and MIN_WINDOW <= ready <= MAX_READY_LENGTH)):
        length = ready
        count = samples or min(sum(len(sample.ready) for sample in drawn), request.ready_count)
    encoder = Encoder(load_tokenizer, vocab_size, counts)
    supplies = [Supply(sample, encoder, count, length, counts) for sample in drawn]
    windows, used = pack(supplies, count, length, seed)
    if not len(windows):
        windows, used = _one_short_window(supplies, seq_len), supplies
        say(f"Calibration: the data is less than one window of {length}; using one of {windows.size} tokens.")
    elif len(windows) < count:
        say(f"Calibration: the data fills only {len(windows)} of the {count} windows asked for.")

    names = tuple(dict.fromkeys(supply.sample.name for supply in used))
    if unused := [name for name in dict.fromkeys(sample.name for sample in drawn) if name not in names]:
        say(f"Calibration: no window was left for {', '.join(unused)}.")
    if counts["plain"]:
        cause = "the chat template refuses them" if encoder.template.exists else "there is no chat template"
        say(f"Calibration: {counts['plain']:,} chat rows are written as plain text, as {cause}.")
    say(_summary(windows, names, counts))
    return CalibrationSet(windows, _digest(windows), names, dict(counts))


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
    return (
        f"Calibration: {len(windows)} × {windows.shape[1]} tokens from {', '.join(names)}. "
        f"Rows: {counts['rows']:,} read, {counts['blank']:,} blank skipped, {counts['used']:,} used "
        f"({counts['packed']:,} packed, {counts['templated']:,} templated, {counts['cut']:,} cut)."
    )


def _digest(windows: np.ndarray) -> str:
    shape = np.array(windows.shape, dtype="<i8")
    return hashlib.sha256(shape.tobytes() + windows.astype("<i8").tobytes()).hexdigest()
