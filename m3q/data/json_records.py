"""Records of a JSON array or of JSON Lines, one at a time. Either may have either suffix."""

import json
import re
from collections.abc import Iterator
from typing import Any

from m3q.configs.stored import too_deep
from m3q.data.decoding import Characters, row_too_long
from m3q.data.rows import MAX_ROW_CHARS, field_name, holds_rows
from m3q.errors import InputError

_CHUNK = 1 << 18
_DECODER = json.JSONDecoder()
_GAP = re.compile(r"[\s,\x1a\x1e]*")
# A list of token ids or of messages is one row; any other list holds rows.
_ROW_LIST = re.compile(r'\[\s*(-?\d|\{\s*"(role|from)"|\{\s*"content"\s*:\s*"(\\.|[^"\\])*+"\s*,\s*"role")')
_WRAPPERS = ("data", "rows", "train", "examples", "samples", "items", "records")


def json_records(source: Characters) -> Iterator[tuple[Any, str]]:
    """Each record and where it is. A blank line between JSON Lines is a None record."""
    cursor = _Cursor(source)
    in_array, is_first = False, True
    while True:
        line = cursor.line
        start = cursor.next_character()
        if not in_array:
            yield from ((None, "") for _ in range(cursor.line - line - 1))
        if not start:
            break
        if start == "]" and in_array:
            in_array = False
            cursor.position += 1
        elif start == "[" and not in_array and not _ROW_LIST.match(cursor.buffer, cursor.position):
            in_array = True
            cursor.position += 1
        else:
            where, value = cursor.where, cursor.value()
            rows = _wrapped_rows(value)
            if rows is None and is_first and (rows := _rows_of_columns(value)) and cursor.next_character():
                rows = None
            if rows is None:
                yield value, where
            else:
                yield from ((row, f"{where}, item {index}") for index, row in enumerate(rows, 1))
        is_first = False
    if in_array:
        raise InputError(f"{cursor.where}: the file ends before its closing ]. Copy or export it again.")


def _wrapped_rows(value: Any) -> list[Any] | None:
    if not isinstance(value, dict) or holds_rows([field_name(key) for key in value]):
        return None
    rows = next((rows for key, rows in value.items() if field_name(key) in _WRAPPERS and isinstance(rows, list)), None)
    if rows and isinstance(names := value.get("columns"), list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]  # pandas' "split"
    return rows


def _rows_of_columns(value: Any) -> list[Any] | None:
    """A whole file may be one object of columns: numbered, as pandas writes them, or lists, as a tokenizer does."""
    if not isinstance(value, dict):
        return None
    columns: list[list[Any]] = []
    for key, column in value.items():
        if isinstance(column, dict) and all(map(str.isdecimal, column)):
            column = list(column.values())
        if not isinstance(column, list) or not column or len(column) != len(columns[0] if columns else column):
            return None
        if holds_rows([field_name(key)]) and (isinstance(column[0], int | float | dict) or str(column[0]).isdecimal()):
            return None  # the ids or the messages of a single row
        columns.append(column)
    return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)] or None


class _Cursor:
    """A place in the file, with only the text from there to the end of a row in memory."""

    def __init__(self, source: Characters) -> None:
        self.source = source
        self.buffer = ""
        self.position = 0
        self.line = 1

    @property
    def where(self) -> str:
        return f"{self.source.name}, line {self.line}"

    def next_character(self) -> str:
        while True:
            gap = _GAP.match(self.buffer, self.position)
            self._move_to(gap.end() if gap else self.position)
            if len(self.buffer) - self.position >= _CHUNK // 4 or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text cannot mend an error on a finished line.
                if self.buffer.find("\n", error.pos) < 0:
                    if len(self.buffer) - self.position > MAX_ROW_CHARS:
                        raise row_too_long(self.where) from None
                    if self._read_more():
                        continue
                raise self._invalid(error) from None
            except RecursionError:
                raise too_deep(f"{self.where}: the row") from None
            except ValueError:
                raise InputError(f"{self.where}: the row holds a number of thousands of digits. Remove it.") from None
            self._move_to(end)
            return value

    def _invalid(self, error: json.JSONDecodeError) -> InputError:
        later = error.doc.count("\n", self.position, error.pos)
        place = f" on line {self.line + later}" if later else ""
        return InputError(
            f"{self.where}: the row is not valid JSON ({error.msg.removesuffix(' at')}{place}). "
            "Mend or remove it; plain text belongs in a .txt file."
        )

    def _move_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        # Doubling keeps the repeated attempts to parse a long row linear in its length.
        held = len(self.buffer) - self.position
        more = self.source.read(max(1, min(max(_CHUNK, held), MAX_ROW_CHARS + 1 - held)))
        if more:
            self.buffer, self.position = self.buffer[self.position :] + more, 0
        return bool(more)
