"""Rows and records of local files, streamed."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import ijson

from m3q.configs.stored import read_json, require_fetched, too_deep
from m3q.data.messages import field_name
from m3q.data.rows import KNOWN_FIELDS, Row, Text, holds_rows, parse_row
from m3q.errors import InputError

MAX_ROW_CHARS = 16_000_000
_RUNNING_TEXT = (".txt", ".md")
DELIMITED_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", *DELIMITED_SUFFIXES, ".parquet", ".arrow")
SUFFIXES = (*_RUNNING_TEXT, *RECORD_SUFFIXES)
_LISTED = ", ".join(SUFFIXES)
# What describes a downloaded dataset is not part of it.
_SIDE_FILE = re.compile(
    r"(readme|licen[sc]e)(\.\w+)?|dataset_(infos?|dict)\.json|state\.json|cache-\w+\.arrow", re.IGNORECASE
)
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
# The last place where a tokenizer would split anyway: a line's start, or else before a word's space.
_BREAKS = (re.compile(r".*\n(?=\S)", re.DOTALL), re.compile(r".*\S(?= \S)", re.DOTALL))

_JSON_CHUNK = 1 << 18
# A list of token ids or of messages is one row; any other list holds rows.
_ARRAY = re.compile(r'\[(?!\s*(-?\d|\{\s*"(role|from)"|\{\s*"content"\s*:\s*"(\\.|[^"\\])*+"\s*,\s*"role"))')
_SPANS_LINES = re.compile(r".*([\[{]|[^}\]\s]\s*,)[ \t]*\n|.*\n[ \t]+\S")
_NAN_FIELD = re.compile(r'":(?<!\\":)\s*NaN\b')
_WRAPPERS = ("data", "rows", "train", "examples", "samples", "items", "records")

_HEADER_WITHIN = 20
# In a table of one column, commas and semicolons are part of the text.
_ONE_COLUMN = "\x1f"
_IDENTIFIER = re.compile(r"[^\W\d]\w*")

Records = Iterator[tuple[Any, str]]  # each with where it is, for messages


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def data_files(folder: Path) -> list[Path]:
    """The data files in a folder and below it, in a fixed order."""
    files = sorted(
        path
        for path in folder.rglob("*")
        if suffix_of(path) in SUFFIXES
        and not _SIDE_FILE.fullmatch(path.name)
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and path.is_file()
        and not _is_stale_shard(path)
    )
    if not files:
        raise InputError(f"{folder} holds no data file. Give a folder with any of {_LISTED}.")
    return files


def saved_state(folder: Path) -> dict[str, Any]:
    """What `datasets`' `save_to_disk` recorded of the split in this folder. Empty if it did not write the folder."""
    state = read_json(path) if (path := folder / "state.json").is_file() else {}
    return state if isinstance(state.get("_data_files"), list) else {}


def _is_stale_shard(path: Path) -> bool:
    """Saving to a folder again with another number of shards leaves the earlier ones there."""
    state = saved_state(path.parent) if path.suffix == ".arrow" else {}
    return bool(state) and {"filename": path.name} not in state["_data_files"]


def read_rows(path: Path, passage_chars: int = 8192) -> Iterator[Row | None]:
    """The file's rows in order, with None for a blank one. Running text comes in passages."""
    if suffix_of(path) in _RUNNING_TEXT:
        with _opened(path) as stream:
            yield from _passages(_TextFile(stream, str(path)), passage_chars)
    else:
        yield from (parse_row(record, where) for record, where in read_records(path))


def read_records(path: Path, *, any_columns: bool = False) -> Records:
    """The records of a table or a JSON file. Without `any_columns`, a header must name a column that holds text."""
    suffix, name = suffix_of(path), str(path)
    with _opened(path) as stream:
        if suffix in (".parquet", ".arrow"):
            yield from _arrow_records(stream, name, suffix)
        elif suffix in DELIMITED_SUFFIXES:
            yield from _delimited_records(_TextFile(stream, name), any_columns)
        else:
            yield from _json_records(stream, name)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if suffix_of(path) not in SUFFIXES:
        raise InputError(f"{path}: the suffix names no known format. Use one of {_LISTED}, gzipped or not.")
    try:
        with path.open("rb") as file:
            require_fetched(start := file.peek(64), path)
            # Not by the suffix: browsers unpack a download and keep its name.
            yield gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file
    except PermissionError:
        raise InputError(f"{path} cannot be read: permission denied. Change its permissions.") from None
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from None


class _TextFile:
    """A text stream that counts its lines, so that errors can name one."""

    def __init__(self, stream: Any, name: str) -> None:
        self.name, self.line = name, 1
        self._text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="surrogateescape")

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def peek(self, size: int) -> str:
        """The start of the file, before anything else is read."""
        start = self._text.read(size)
        self._text.seek(0)
        return start

    def read(self, size: int) -> str:
        return self._checked(self._text.read(size))

    def readline(self) -> str:
        line = self._text.readline(MAX_ROW_CHARS + 1)
        if len(line) > MAX_ROW_CHARS:
            raise _too_long(self.where)
        return self._checked(line)

    def _checked(self, text: str) -> str:
        if ("\0" in text or not text.isascii()) and (bad := _NOT_TEXT.search(text)):
            self.line += text.count("\n", 0, bad.start())
            if bad[0] == "\0":
                raise InputError(f"{self.where}: a NUL byte, so the file is binary or padded. Export it as UTF-8 text.")
            raise InputError(
                f"{self.where}: byte 0x{ord(bad[0]) & 0xFF:02x} is not UTF-8 text. Save the file as UTF-8."
            )
        self.line += text.count("\n")
        # Files joined with `cat` have a byte-order mark at the start of each part.
        return text.replace("\ufeff", "")


def _too_long(where: str) -> InputError:
    return InputError(
        f"{where}: the row is longer than the limit of {MAX_ROW_CHARS:,} characters. "
        "Write one row a line as .jsonl, or running text as .txt."
    )


def _passages(source: _TextFile, size: int) -> Iterator[Row | None]:
    text = ""
    while more := source.read(size):
        text = text + more if text else more.lstrip("\n")
        while len(text) > size:
            breaks = (pattern.match(text, size // 2, size) for pattern in _BREAKS)
            end = next((found.end() for found in breaks if found), size)
            yield Text(text[:end], running=True) if text[:end].strip() else None
            text = text[end:]
    if text.strip():
        yield Text(text.rstrip(), running=True)


def _json_records(stream: Any, name: str) -> Records:
    """Either suffix may hold an array, a row a line, or an object that wraps the rows."""
    source = _TextFile(stream, name)
    start = source.peek(_JSON_CHUNK).lstrip()
    if _ARRAY.match(start):
        yield from _json_values(source, "item")
        return
    values = (
        _json_values(source, "") if start.startswith(("{", "[")) and _SPANS_LINES.match(start) else _json_lines(source)
    )
    first = list(islice((pair for pair in values if pair[0] is not None), 1))
    second: list[tuple[Any, str]] = []
    if first and (columns := _rows_of_columns(first[0][0])):
        second = list(islice((pair for pair in values if pair[0] is not None), 1))
        if not second:
            first = [({"data": columns}, first[0][1])]
    for value, where in chain(first, second, values):
        if (rows := _wrapped_rows(value)) is None:
            yield value, where
        else:
            yield from ((row, f"{where}, item {index}") for index, row in enumerate(rows, 1))


def _json_lines(source: _TextFile) -> Records:
    while True:
        where = source.where
        if not (line := source.readline()):
            return
        try:
            yield json.loads(line.strip().strip(",\x1a") or "null"), where
        except json.JSONDecodeError as error:
            raise _not_json(where, error.msg.removesuffix(" at")) from None
        except RecursionError:
            raise too_deep(f"{where}: the row") from None
        except ValueError:
            raise InputError(f"{where}: the row holds a number of thousands of digits. Remove it.") from None


def _json_values(source: _TextFile, prefix: str) -> Records:
    """The values at ijson's `prefix`, of JSON whose rows are not its lines."""
    number = unparsed = 0

    def chunks() -> Iterator[bytes]:
        nonlocal unparsed
        rest = ""
        while more := source.read(_JSON_CHUNK):
            if (unparsed := unparsed + len(more)) > MAX_ROW_CHARS + _JSON_CHUNK:
                raise _too_long(f"{source.name}, item {number + 1}")
            # Python writes a missing number as NaN, which ijson refuses. Cutting at a comma keeps that field whole.
            text, comma, after = more.rpartition(",")
            if comma:
                yield _NAN_FIELD.sub('":null', rest + text + comma).encode()
            rest = after if comma else rest + after
        yield _NAN_FIELD.sub('":null', rest).rstrip("\x1a").encode()

    try:
        for value in ijson.items(ijson.from_iter(chunks()), prefix, use_float=True, multiple_values=True):
            number, unparsed = number + 1, 0
            yield value, f"{source.name}, item {number}"
    except ijson.JSONError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise _not_json(f"{source.name}, item {number + 1}", cause) from None


def _not_json(where: str, cause: str) -> InputError:
    return InputError(
        f"{where}: the row is not valid JSON ({cause}). Mend or remove it; plain text belongs in a .txt file."
    )


def _wrapped_rows(value: Any) -> list[Any] | None:
    if not isinstance(value, dict) or holds_rows([field_name(key) for key in value]):
        return None
    rows = next((rows for key, rows in value.items() if field_name(key) in _WRAPPERS and isinstance(rows, list)), None)
    if rows and isinstance(names := value.get("columns"), list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]  # pandas' "split"
    return rows


def _rows_of_columns(value: Any) -> list[Any] | None:
    """Turn one object of columns into rows. They are numbered, as pandas writes them, or lists, as a tokenizer does."""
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


def _delimited_records(source: _TextFile, any_columns: bool) -> Records:
    csv.field_size_limit(MAX_ROW_CHARS)
    header, delimiter = _header(source, any_columns)
    if not header:
        return
    last_line, names = "", [field_name(cell) for cell in header]

    def lines() -> Iterator[str]:
        nonlocal last_line
        while last_line := source.readline():
            yield last_line

    reader = csv.reader(lines(), delimiter=delimiter, strict=True, skipinitialspace=delimiter in ",;")
    while True:
        start = source.line
        where = f"{source.name}, line {start}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Tab-separated files are often written with no quoting, so text may start with a quote.
            if delimiter not in ("\t", _ONE_COLUMN) or source.line > start + 1 or not last_line:
                raise InputError(
                    f"{where}: a quote is left open or misplaced ({error}). "
                    'Put the cell in quotes, and write each quote inside it as "".'
                ) from None
            cells = last_line.rstrip("\n").split(delimiter)
        cells = [cell.strip() for cell in cells]
        if any(cells[len(header) :]):
            raise InputError(
                f"{where}: {len(cells)} cells under {len(header)} column names. "
                f"Put text that contains {delimiter!r} in quotes."
            )
        if [field_name(cell[:200]) for cell in cells] != names:  # joined files repeat their header
            yield dict(zip(header, cells + [""] * len(header), strict=False)), where


def _header(source: _TextFile, any_columns: bool) -> tuple[list[str], str]:
    """The first line that names a known column, below any title, and the separator that shows it."""
    first = ""
    for _ in range(_HEADER_WITHIN):
        line = source.readline().strip("\n")
        first = first or line.strip()
        for delimiter in (_ONE_COLUMN, "\t", ",", ";", "|"):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [field_name(cell) for cell in cells]
            named = [cell.strip() for cell in cells if cell.strip()]
            if holds_rows(names) or (any_columns and named[1:] and all(map(_IDENTIFIER.fullmatch, named))):
                if twice := [name for name in names if names.count(name) > 1 and holds_rows([name])]:
                    raise InputError(f"{source.name}: two columns are named {twice[0]}. Rename one.")
                return [cell.strip() for cell in cells], delimiter
    if first:
        wanted = "the names of the fields" if any_columns else KNOWN_FIELDS
        raise InputError(
            f"{source.name}, line 1: {first[:80]!a} names no known column. Add a header line with {wanted}."
        )
    return [], ""


def _arrow_records(stream: Any, name: str, suffix: str) -> Records:
    import pyarrow

    number = 0
    try:
        for batch in _parquet_batches(stream, name) if suffix == ".parquet" else pyarrow.ipc.open_stream(stream):
            for index in range(len(batch)) if batch.nbytes > MAX_ROW_CHARS else ():
                if batch.slice(index, 1).nbytes > MAX_ROW_CHARS:
                    raise _too_long(f"{name}, row {number + index + 1}")
            for record in batch.to_pylist():
                number += 1
                yield record, f"{name}, row {number}"
    except pyarrow.ArrowException as error:
        raise InputError(
            f"{name} is not a whole {suffix[1:].title()} file ({error}). Copy or export it again."
        ) from None


def _parquet_batches(stream: Any, name: str) -> Iterator[Any]:
    import pyarrow.parquet

    # With a buffer size, pages are read as needed instead of a whole row group at once.
    table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    if row_bytes > MAX_ROW_CHARS:
        raise _too_long(name)
    return table.iter_batches(batch_size=min(64, MAX_ROW_CHARS // (row_bytes + 1) + 1), use_threads=False)
