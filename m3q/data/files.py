"""Rows of a local file or folder, streamed. Nothing here is particular to calibration."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from m3q.data.decoding import Characters, open_bytes
from m3q.data.json_records import json_records
from m3q.data.rows import Row, Text, parse_row
from m3q.data.tables import delimited_records, parquet_records
from m3q.errors import InputError

_RUNNING_TEXT = (".txt", ".md")
DELIMITED_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", *DELIMITED_SUFFIXES, ".parquet")
SUFFIXES = (*_RUNNING_TEXT, *RECORD_SUFFIXES)
_LISTED = ", ".join(SUFFIXES)
# What describes a downloaded dataset is not part of it.
_SIDE_FILE = re.compile(r"(readme|licen[sc]e)(\.\w+)?|dataset_(infos?|dict)\.json|state\.json", re.IGNORECASE)
# The last place where a tokenizer would split anyway: a line's start, or else before a word's space.
_BREAKS = (re.compile(r".*\n(?=\S)", re.DOTALL), re.compile(r".*\S(?= \S)", re.DOTALL))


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
    )
    if not files:
        raise InputError(f"{folder} holds no data file. Give a folder with any of {_LISTED}.")
    return files


def read_rows(path: Path, passage_chars: int = 8192) -> Iterator[Row | None]:
    """The file's rows in order, with None for a blank one. Running text comes in passages."""
    if suffix_of(path) in _RUNNING_TEXT:
        with _opened(path) as stream:
            yield from _passages(Characters(stream, str(path)), passage_chars)
    else:
        yield from (parse_row(record, where) for record, where in read_records(path))


def read_records(path: Path, *, any_columns: bool = False) -> Iterator[tuple[Any, str]]:
    """Those of a table or a JSON file, each with where it is."""
    suffix, name = suffix_of(path), str(path)
    with _opened(path) as stream:
        if suffix == ".parquet":
            yield from parquet_records(stream, name)
        elif suffix in DELIMITED_SUFFIXES:
            yield from delimited_records(Characters(stream, name), any_columns)
        else:
            yield from json_records(Characters(stream, name))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    name = str(path)
    if suffix_of(path) not in SUFFIXES:
        raise InputError(f"{name}: the suffix names no known format. Use one of {_LISTED}, gzipped or not.")
    try:
        with open_bytes(path) as stream:
            yield stream
    except PermissionError:
        raise InputError(f"{name} cannot be read: permission denied. Change its permissions.") from None
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"{name} is damaged or cut short ({error}). Copy or download it again.") from None


def _passages(source: Characters, size: int) -> Iterator[Row | None]:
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
