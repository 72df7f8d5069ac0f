"""Records of a CSV, TSV or Parquet table, one at a time."""

import csv
from collections.abc import Iterator
from typing import Any

from m3q.errors import InputError
from m3q.tuning.calibration.decoding import Characters
from m3q.tuning.calibration.rows import KNOWN_FIELDS, MAX_ROW_CHARS, field_name, holds_rows

_HEADER_WITHIN = 20
# In a table of one column, commas and semicolons are part of the text.
_ONE_COLUMN = "\x1f"


def delimited_records(source: Characters) -> Iterator[tuple[Any, str]]:
    csv.field_size_limit(MAX_ROW_CHARS)
    header, delimiter = _header(source)
    if not header:
        return
    last_line = ""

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
        if [field_name(cell) for cell in cells] != header:  # joined files repeat their header
            yield dict(zip(header, cells + [""] * len(header), strict=False)), where


def _header(source: Characters) -> tuple[list[str], str]:
    """The first line that names a known column, below any title, and the separator that shows it."""
    first = ""
    for _ in range(_HEADER_WITHIN):
        line = source.readline().strip("\n")
        first = first or line.strip()
        for delimiter in (_ONE_COLUMN, "\t", ",", ";", "|"):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [field_name(cell) for cell in cells]
            if holds_rows(names):
                if twice := [name for name in names if names.count(name) > 1 and holds_rows([name])]:
                    raise InputError(f"{source.name}: two columns are named {twice[0]}. Rename one.")
                return names, delimiter
    if first:
        raise InputError(
            f"{source.name}, line 1: {first[:80]!a} names no known column. Add a header line with {KNOWN_FIELDS}."
        )
    return [], ""


def parquet_records(stream: Any, name: str) -> Iterator[tuple[Any, str]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{name}: reading Parquet needs pyarrow. Run `pip install pyarrow`.") from None

    try:
        # With a buffer size, pages are read as needed instead of a whole row group at once.
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(batch_size=64, use_threads=False)
        records = (record for batch in batches for record in batch.to_pylist())
        yield from ((record, f"{name}, row {index}") for index, record in enumerate(records, 1))
    except pyarrow.ArrowException as error:
        raise InputError(f"{name} is not a whole Parquet file ({error}). Copy or export it again.") from None
