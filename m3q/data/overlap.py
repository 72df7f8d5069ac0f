"""Fingerprints that show whether a text was calibrated on, and hold nothing readable.

A sketch is the smallest hashes of a text's overlapping spans (bottom-k MinHash). Another text's hashes in the same
range are a fair sample of its spans, so the share of them in the sketch estimates the overlap.
"""

import base64
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import xxhash

from m3q.data.rows import Chat, Row, Tokens

SPAN = 64  # tokens, or letters and digits: long enough that two texts share one only by copying
_SKETCH_SIZE = 1024
_LEAST_MATCHES = 4
_OPENING_SYMBOLS = 16_384
_ROW_SYMBOLS = 1 << 20
_NOT_LETTERS = re.compile(r"[\W_]+")
_ODD = np.uint64(0x9E3779B97F4A7C15)


def span_hashes(symbols: np.ndarray) -> np.ndarray:
    """A 32-bit hash of each run of SPAN symbols. Stored sketches depend on it, so it must not change."""
    hashes, width = (symbols.astype(np.uint64) + np.uint64(1)) * _ODD, 1
    while width < SPAN:
        hashes = (hashes[:-width] * _ODD + (hashes[width:] ^ (hashes[width:] >> np.uint64(29)))) * _ODD
        width *= 2
    return (hashes >> np.uint64(32)).astype("<u4")


def row_symbols(row: Row) -> np.ndarray:
    """Normalize a row's own content, so that it survives another file format, line width or letter case."""
    if isinstance(row, Tokens):
        return row.ids[:_ROW_SYMBOLS].astype("<u4")
    if isinstance(row, Chat):
        # Held-out chats may share the system prompt, examples and history. The last exchange is their own.
        *asked, reply = [message for message in row.messages if message["role"] != "system"] or row.messages
        question = asked[-1]["content"][-2 * SPAN :] if asked else ""
        text = question + reply.get("reasoning_content", "") + reply["content"] + str(reply.get("tool_calls", ""))
    else:
        text = row.text
    return np.frombuffer(_NOT_LETTERS.sub("", text[:_ROW_SYMBOLS]).lower().encode("utf-32-le"), "<u4")


def row_hashes(rows: Iterable[Row]) -> Iterator[np.ndarray]:
    """Hash each row's spans. A row of a quarter of a span or more is padded to one."""
    for symbols in map(row_symbols, rows):
        if len(symbols) >= SPAN // 4:
            yield span_hashes(symbols if len(symbols) >= SPAN else np.pad(symbols, (0, SPAN - len(symbols))))


def opening(rows: Iterable[Row | None]) -> str:
    """A hash of how a source starts, which tells it even when the sample is a small part of it."""
    found, left = xxhash.xxh3_64(), _OPENING_SYMBOLS
    for symbols in map(row_symbols, filter(None, rows)):
        found.update(symbols[:left].tobytes())
        if (left := left - len(symbols)) <= 0:
            break
    return found.hexdigest()


def window_hashes(windows: np.ndarray) -> Iterator[np.ndarray]:
    """Hash the spans that occur once. What a text repeats is boilerplate, which held-out text has too."""
    found, times = np.unique(np.concatenate([span_hashes(window) for window in windows]), return_counts=True)
    yield found[times == 1]


def sketch(hashes: Iterable[np.ndarray]) -> str:
    smallest = np.empty(0, "<u4")
    for each in hashes:
        if len(each := each[each < smallest[-1]] if len(smallest) == _SKETCH_SIZE else each):
            smallest = np.union1d(smallest, each)[:_SKETCH_SIZE]
    return base64.b64encode(smallest.tobytes()).decode()


def shared(stored: object, hashes: Iterable[np.ndarray]) -> float:
    """The share of the smaller text that the other one holds, given a sketch of one and the hashes of the other."""
    known = np.empty(0, "<u4")
    with suppress(ValueError, TypeError):  # it comes from a manifest, which anyone may have written
        known = np.frombuffer(base64.b64decode(str(stored or "")), "<u4")
    if not len(known):
        return 0.0
    in_range = (each[each <= known[-1]] if len(known) >= _SKETCH_SIZE else each for each in hashes)
    found, times = np.unique(np.concatenate([known[:0], *in_range]), return_counts=True)
    matches = int(np.isin(found[times == 1], known).sum())  # not boilerplate
    return matches / min(len(found), len(known)) if matches >= _LEAST_MATCHES else 0.0
