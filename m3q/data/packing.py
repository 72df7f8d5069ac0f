"""Sampled rows to windows: packing within a source, and sharing between sources."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from m3q.data.encoding import Encoder
from m3q.data.rows import Text
from m3q.data.sampling import Sample, row_limit


class _Piece(NamedTuple):
    ids: np.ndarray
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
        self._pieces: dict[int, _Piece] = {}
        self._guests: list[np.ndarray] = []
        self.tokens = 0

    def holds(self, tokens: int) -> bool:
        while self.tokens < tokens:
            if (entry := next(self._rows, None)) is None:
                return False
            place, row = entry
            ids = self._encoder.encode(row)
            running = isinstance(row, Text) and row.running
            self._counts["used"] += 1
            if not running and not self.is_ready:
                if self._limit and (len(ids) > self._limit or place in self.sample.trimmed):
                    ids = ids[: self._limit]
                    self._counts["cut"] += 1
                self._counts["packed"] += len(ids) < self._length
            separator = self._encoder.separator(row, ids)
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
            parts.append(piece.ids)
            if not (piece.running and place + 1 in self._pieces and self._pieces[place + 1].running):
                parts.append(piece.separator)
        return np.concatenate(parts) if parts else np.empty(0, dtype=np.int64)

    def windows(self, count: int, seed: int) -> np.ndarray:
        windows = self.stream()[: count * self._length].reshape(count, self._length)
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
    packed = np.array([next(windows[supply]) for supply in turns], dtype=np.int64).reshape(-1, length)
    return packed, [supply for supply in supplies if any(supply in carried[turn] for turn in turns)]
