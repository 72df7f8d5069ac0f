"""Rows to windows: a random sample of each source, in memory that the request bounds, and its packing."""

import heapq
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from m3q.data.encoding import CHARS_PER_TOKEN, ROLES, Encoder, Turn, labelled
from m3q.data.excerpts import ChatTrimmer, TurnSelector, message_chars, reply_chars, shortened
from m3q.data.rows import Chat, Row, Text, Tokens, check_ids

# Reading stops here, so that a huge source still starts the run in seconds.
SCAN_CHARS = 256_000_000


@dataclass
class Sample:
    name: str
    rows: Iterable[tuple[int, Row]]  # (place in the source, row), in the order to use them
    row_count: int | None = None  # None for a curated source, whose rows are used whole and in order
    weight: float = 1.0
    ready: list[Tokens] = field(default_factory=list)  # the first rows, if all are ids of one length
    trimmed: set[int] = field(default_factory=set)  # places of rows that lost a part
    partial: bool = False  # reading stopped early


@dataclass(frozen=True)
class Request:
    count: int
    length: int
    ready_count: int  # rows to keep if they prove to be finished windows
    vocab_size: int
    seed: int

    @property
    def chars(self) -> int:
        return self.count * self.length * CHARS_PER_TOKEN


def row_limit(count: int, length: int, rows: int) -> int:
    """The tokens one row may give: a window, or an equal share where the rows are few."""
    return max(length, -(-count * length // rows))


def draw(name: str, files: Sequence[Iterable[Row | None]], request: Request, counts: Counter[str]) -> Sample:
    """Give every row a random key, and keep those with the largest: no row is favoured by its place."""
    keys = random.Random(request.seed)
    kept: list[tuple[float, int, int, bool, Row]] = []
    ready: list[Tokens] | None = []
    held = seen = 0
    partial, trimmer = False, ChatTrimmer()
    for number, rows in enumerate(files):
        scanned = 0
        for row in rows:
            if scanned > max(SCAN_CHARS / len(files), 2 * request.chars) and (
                not ready or len(ready) == request.ready_count
            ):
                partial = True
                break
            if row is None:
                counts["blank"] += 1
                continue
            seen += 1
            if isinstance(row, Tokens):
                check_ids(row, request.vocab_size)
            if ready is None or not isinstance(row, Tokens) or (ready and len(ready[0].ids) != len(row.ids)):
                ready = None
            elif len(ready) < request.ready_count:
                ready.append(row)

            size, key = row_chars(row), keys.random()
            scanned += size
            whole = row
            if isinstance(row, Chat):
                row = trimmer.without_repeats(row)
            if held >= request.chars and key < kept[0][0]:
                continue
            # The limit only falls as rows are counted, so what is trimmed now would be cut later.
            limit = row_limit(request.count, request.length, seen) * CHARS_PER_TOKEN
            row = _trimmed(row, limit)
            # A chat is sure to give only its replies. Its context counts a little, to bound the memory held.
            worth = max(reply_chars(row), row_chars(row) // 16) if isinstance(row, Chat) else size
            worth = min(worth, request.length * CHARS_PER_TOKEN)
            is_cut = row is not whole if isinstance(row, Chat) else size > limit
            # Places skip one between files, so that two files never read as one running text.
            heapq.heappush(kept, (key, seen + number, worth, is_cut, row))
            held += worth
            while held - kept[0][2] >= request.chars:
                held -= heapq.heappop(kept)[2]
    counts["rows"] += seen
    kept.sort(reverse=True)
    return Sample(
        name,
        [(place, row) for _, place, _, _, row in kept],
        row_count=seen,
        ready=ready or [],
        trimmed={place for _, place, _, is_cut, _ in kept if is_cut},
        partial=partial,
    )


def row_chars(row: Row) -> int:
    if isinstance(row, Tokens):
        return len(row.ids) * CHARS_PER_TOKEN
    if isinstance(row, Text):
        return len(row.text)
    return sum(map(message_chars, row.messages)) + len(str(row.tools or ""))


def _trimmed(row: Row, chars: int) -> Row:
    """Cut a row down to about `chars` characters."""
    if isinstance(row, Tokens):
        return replace(row, ids=row.ids[: chars // CHARS_PER_TOKEN].copy())
    return replace(row, text=row.text[:chars]) if isinstance(row, Text) else shortened(row, chars)


class _Piece(NamedTuple):
    tokens: np.ndarray  # as `labelled` gives them, like all tokens here
    separator: np.ndarray
    running: bool


class Supply:
    """One source's tokens. Rows are tokenized only when a window needs them."""

    def __init__(self, sample: Sample, encoder: Encoder, count: int, length: int, counts: Counter[str]) -> None:
        self.sample = sample
        self._encoder = encoder
        self._counts = counts
        self._length = length
        self.is_ready = bool(sample.ready) and len(sample.ready[0].ids) == length
        self._limit = row_limit(count, length, sample.row_count) if sample.row_count else None
        self._rows = iter(enumerate(sample.ready) if self.is_ready else sample.rows)
        self._selector = TurnSelector(length)
        self._pieces: dict[int, _Piece] = {}
        self._guests: list[np.ndarray] = []
        self.tokens = 0

    def holds(self, tokens: int) -> bool:
        while self.tokens < tokens:
            if (entry := next(self._rows, None)) is None:
                return False
            place, row = entry
            running = isinstance(row, Text) and row.running
            if isinstance(row, Chat):
                turns = self._encoder.turns(row)
                whole = sum(len(turn.ids) for turn in turns)
                ids = labelled(self._selector.select(turns, self._limit or whole))
            else:
                ids = labelled([Turn("text", self._encoder.encode(row))])
                whole, ids = len(ids), ids if running or self.is_ready else ids[: self._limit]
            self._counts["used"] += 1
            if not running and not self.is_ready:
                self._counts["cut"] += len(ids) < whole or place in self.sample.trimmed
                self._counts["packed"] += len(ids) < self._length
            role = ROLES[ids[-1, 1]] if len(ids) else "text"
            separator = labelled([Turn(role, self._encoder.separator(row, ids[:, 0]))])
            self._pieces[place] = _Piece(ids, separator, running)
            # A passage loses its separator if the next one is drawn too.
            self.tokens += len(ids) + (0 if running else len(separator))
        return True

    def adopt(self, ids: np.ndarray) -> None:
        """Carry what another source has too little of to fill a window."""
        self._guests.append(ids)
        self.tokens += len(ids)

    def stream(self) -> np.ndarray:
        parts = list(self._guests)
        for place, piece in sorted(self._pieces.items()):
            parts.append(piece.tokens)
            if not (piece.running and place + 1 in self._pieces and self._pieces[place + 1].running):
                parts.append(piece.separator)
        return np.concatenate(parts) if parts else labelled([])

    def windows(self, count: int, seed: int) -> np.ndarray:
        windows = self.stream()[: count * self._length].reshape(count, self._length, 2)
        if self.is_ready or self.sample.row_count is None:
            return windows
        # Files are often sorted by subject; a prefix of the windows must not be.
        return np.random.default_rng(abs(seed)).permutation(windows)


def pack(supplies: Sequence[Supply], count: int, length: int, seed: int) -> tuple[np.ndarray, list[Supply]]:
    """Up to `count` windows, and the supplies that are in them. Every prefix keeps the sources' shares."""
    taken = dict.fromkeys(supplies, 0)
    carried = {supply: {supply} for supply in supplies}
    active = list(supplies)
    turns: list[Supply] = []
    while active and len(turns) < count:
        supply = min(active, key=lambda supply: (taken[supply] + 0.5) / supply.sample.weight)
        if supply.holds((taken[supply] + 1) * length):
            taken[supply] += 1
            turns.append(supply)
            continue
        active.remove(supply)
        if hosts := [other for other in active if not other.is_ready]:
            host = max(hosts, key=taken.__getitem__)
            host.adopt(supply.stream()[taken[supply] * length :])
            carried[host] |= carried[supply]

    windows = {supply: iter(supply.windows(share, seed)) for supply, share in taken.items()}
    packed = np.array([next(windows[supply]) for supply in turns], dtype=np.int64).reshape(-1, length, 2)
    return packed, [supply for supply in supplies if any(supply in carried[turn] for turn in turns)]
