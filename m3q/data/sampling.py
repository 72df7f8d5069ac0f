"""One pass over a source that keeps a random sample of its rows, in memory that the request bounds."""

import heapq
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from m3q.data.encoding import check_ids
from m3q.data.rows import Chat, Row, Text, Tokens

# Text is measured before it is tokenized. Few texts need more characters for a token than this.
CHARS_PER_TOKEN = 10
# Reading stops here, so that a huge source still starts the run in seconds.
SCAN_CHARS = 256_000_000


@dataclass
class Sample:
    name: str
    rows: Iterable[tuple[int, Row]]  # (place in the source, row), in the order to use them
    row_count: int | None = None  # None for a curated source, whose rows are used whole and in order
    weight: float = 1.0
    ready: list[Tokens] = field(default_factory=list)  # the first rows, if all are ids of one length
    trimmed: set[int] = field(default_factory=set)  # places of rows that lost their end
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
    partial = False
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

            size, key = _size(row), keys.random()
            scanned += size
            if held >= request.chars and key < kept[0][0]:
                continue
            # The limit only falls as rows are counted, so what is trimmed now would be cut later.
            limit = row_limit(request.count, request.length, seen) * CHARS_PER_TOKEN
            worth = min(size, request.length * CHARS_PER_TOKEN)
            # Places skip one between files, so that two files never read as one running text.
            heapq.heappush(kept, (key, seen + number, worth, size > limit, _trimmed(row, limit)))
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
        trimmed={place for _, place, _, trimmed, _ in kept if trimmed},
        partial=partial,
    )


def _size(row: Row) -> int:
    if isinstance(row, Tokens):
        return len(row.ids) * CHARS_PER_TOKEN
    if isinstance(row, Text):
        return len(row.text)
    return sum(len(str(value)) for message in row.messages for value in message.values())


def _trimmed(row: Row, chars: int) -> Row:
    if isinstance(row, Tokens):
        return replace(row, ids=row.ids[: chars // CHARS_PER_TOKEN].copy())
    if isinstance(row, Text):
        return replace(row, text=row.text[:chars])
    messages = []
    for message in row.messages:
        texts = {key: message[key][:chars] for key in ("content", "reasoning_content") if key in message}
        messages.append(message | texts)
        chars -= _size(Chat([message]))
        if chars <= 0:
            break
    return replace(row, messages=messages)
