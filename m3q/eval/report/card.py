"""Put scores in a checkpoint's model card, beside those of other tasks that are there already."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from m3q.checkpoint.source import Source
from m3q.configs.card import (
    CARD_FILE,
    SCORE_ROW,
    SCORES_HEADER,
    SCORES_HEADING,
    SCORES_INTRODUCTION,
    SCORES_SECTION,
    code_span,
)
from m3q.configs.stored import replacing
from m3q.errors import InputError
from m3q.eval.report.rows import prompting_of, public_name, rows_of

_REST_OF_TABLE = re.compile(r"(?:\r?\n\|[^\r\n]*)*")


def require_own_card(source: Source) -> None:
    if source.revision or not os.access(source.folder, os.W_OK):
        raise InputError(f"--update-card needs a folder that you can write to, and {source.name} is not one.")


def add_scores(folder: Path, entry: Mapping[str, Any]) -> None:
    """Put the scores of a report's entry in the card. No byte outside m3q's own section changes."""
    path, results = folder / CARD_FILE, entry["results"]
    card = path.read_bytes().decode(errors="surrogateescape") if path.is_file() else ""
    newline = "\r\n" if "\r\n" in card else "\n"
    against = public_name(entry["reference"], code_span) if entry["reference"] else ""
    new = [
        _line(code_span(row.task), code_span(row.metric), *row[2:], prompting_of(entry, row.task, code_span), against)
        for row in rows_of(results)
    ]
    if found := SCORES_SECTION.search(card):
        before, after, rows = card[: found.start()], card[found.end() :], found[0].splitlines()[6:]
        if rows and (rest := _REST_OF_TABLE.match(after)):  # the user's rows, and m3q's below them
            rows, after = rows + rest[0].splitlines()[1:], after[rest.end() :]
        if after.strip() and not after.startswith(newline * 2):  # or it would join the table
            after = newline * (2 - after.startswith(newline)) + after
    else:
        gap = 0 if not card or card.endswith(newline * 2) else 2 - card.endswith(newline)
        before, after, rows = card + newline * gap, newline, []
    replaced = tuple(f"| {code_span(task)} " for task in results)
    own = [row for row in rows if re.fullmatch(SCORE_ROW, row)]
    table = [
        *SCORES_HEADER,
        *(row for row in own if not row.startswith(replaced)),
        *new,
        *(row for row in rows if row not in own),
    ]
    section = newline.join([SCORES_HEADING, "", SCORES_INTRODUCTION, "", *table])
    with replacing(path) as file:
        file.write((before + section + after).encode(errors="surrogateescape"))


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
