"""Bytes to characters: gzip, byte-order marks, UTF-16 and line ends."""

import gzip
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from m3q.configs.stored import require_fetched
from m3q.data.rows import MAX_ROW_CHARS
from m3q.errors import InputError

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's content. Gzip is told by its first bytes: browsers unpack a download and keep its name."""
    with path.open("rb") as raw:
        head = raw.peek(64)
        require_fetched(head, path)
        yield gzip.GzipFile(fileobj=raw) if head.startswith(b"\x1f\x8b") else raw


class Characters:
    """A text stream with \\n for every line end, which counts lines so that errors can name one."""

    def __init__(self, stream: Any, name: str) -> None:
        self.name = name
        self.line = 1
        self._text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="surrogateescape")

    def read(self, size: int) -> str:
        return self._checked(self._text.read(size))

    def readline(self) -> str:
        line = self._text.readline(MAX_ROW_CHARS + 1)
        if len(line) > MAX_ROW_CHARS:
            raise row_too_long(f"{self.name}, line {self.line}")
        return self._checked(line)

    def _checked(self, text: str) -> str:
        if ("\0" in text or not text.isascii()) and (bad := _NOT_TEXT.search(text)):
            line = self.line + text.count("\n", 0, bad.start())
            if bad[0] == "\0":
                raise InputError(
                    f"{self.name}, line {line}: a NUL byte, so the file is binary or padded. "
                    "Export it as plain UTF-8 text."
                )
            raise InputError(
                f"{self.name}, line {line}: byte 0x{ord(bad[0]) & 0xFF:02x} is not UTF-8 text. Save the file as UTF-8."
            )
        self.line += text.count("\n")
        # Files joined with `cat` have a mark at the start of each part.
        return text.replace("\ufeff", "")


def row_too_long(where: str) -> InputError:
    return InputError(
        f"{where}: the row is longer than the limit of {MAX_ROW_CHARS:,} characters. "
        "Write one row a line as .jsonl, or running text as .txt."
    )
