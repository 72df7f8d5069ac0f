"""Records of a CSV, TSV or Parquet table, one at a time."""

import csv
import re
from collections.abc import Iterator
from typing import Any

from m3q.data.decoding import Characters, row_too_long
from m3q.data.rows import KNOWN_FIELDS, MAX_ROW_CHARS, field_name, holds_rows
from m3q.errors import InputError

_HEADER_WITHIN = 20
# In a table of one column, commas and semicolons are part of the text.
_ONE_COLUMN = "\x1f"
_IDENTIFIER = re.compile(r"[^\W\d]\w*")


def delimited_records(source: Characters, any_columns: bool) -> Iterator[tuple[Any, str]]:
    """Without `any_columns`, the header must name a column that holds text."""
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


def _header(source: Characters, any_columns: bool) -> tuple[list[str], str]:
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


def parquet_records(stream: Any, name: str) -> Iterator[tuple[Any, str]]:
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer size, pages are read as needed instead of a whole row group at once.
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        if row_bytes > MAX_ROW_CHARS:
            raise row_too_long(name)
        number = 0
        for batch in table.iter_batches(batch_size=min(64, MAX_ROW_CHARS // (row_bytes + 1) + 1), use_threads=False):
            for index in range(len(batch)) if batch.nbytes > MAX_ROW_CHARS else ():
                if batch.slice(index, 1).nbytes > MAX_ROW_CHARS:
                    raise row_too_long(f"{name}, row {number + index + 1}")
            for record in batch.to_pylist():
                number += 1
                yield record, f"{name}, row {number}"
    except pyarrow.ArrowException as error:
        raise InputError(f"{name} is not a whole Parquet file ({error}). Copy or export it again.") from None
