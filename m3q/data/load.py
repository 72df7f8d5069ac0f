"""Sources in, windows out, and a line to the user for whatever differs from what was asked."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from m3q.data import overlap
from m3q.data import sources as data
from m3q.data.encoding import ROLES, Encoder
from m3q.data.windows import Request, Sample, Supply, pack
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
    drawn = data.named_samples(sources, request, counts, say) if sources else data.default_samples(request, counts, say)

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


def _fingerprint(sources: Sequence[str], drawn: Sequence[Sample]) -> dict[str, Any]:
    places = [data.locate(spec) for spec in sources if spec != data.BUILTIN]
    if not places:
        return {}
    rows = (row for sample in drawn if sample.row_count for _, row in sample.rows)
    openings = [overlap.opening(data.read_source(place)) for place in places if isinstance(place, Path)]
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
