"""Put scores in a checkpoint's model card, beside those of other tasks that are there already."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from m3q.checkpoint.source import Source
from m3q.configs.card import CARD_FILE, SCORES_HEADING, code_span
from m3q.configs.stored import replacing
from m3q.errors import InputError
from m3q.eval.report.rows import HEADINGS, prompting_of, rows_of

_INTRODUCTION = "Measured by `m3q eval`."
# Only a section that m3q wrote is replaced: a source's card may have its own under the same heading.
# It ends with its table, since what follows is the user's.
_OWN_SECTION = re.compile(
    rf"^{SCORES_HEADING}\n\n(?:{_INTRODUCTION}\n(?:\n\|.*)*|None have been measured.*)", re.MULTILINE
)


def require_own_card(source: Source) -> None:
    if source.revision or not os.access(source.folder, os.W_OK):
        raise InputError(f"--update-card needs a folder that you can write to, and {source.name} is not one.")


def add_scores(folder: Path, results: Mapping[str, Any], reference: Mapping[str, Any] | None) -> None:
    path = folder / CARD_FILE
    card = path.read_bytes().decode(errors="surrogateescape") if path.is_file() else ""
    against = (
        code_span(reference["name"] if reference["revision"] else PurePath(reference["name"]).name) if reference else ""
    )
    new = [
        _line(code_span(row.task), code_span(row.metric), *row[2:], prompting_of(results[row.task]), against)
        for row in rows_of(results)
    ]
    found, replaced = _OWN_SECTION.search(card), tuple(f"| {code_span(task)} " for task in results)
    kept = [line for line in (found[0] if found else "").splitlines() if line.startswith("| `")]
    table = [_line(*HEADINGS, "Prompts", "Against"), _line(*["---"] * (len(HEADINGS) + 2))]
    table += [line for line in kept if not line.startswith(replaced)] + new
    section = "\n\n".join([SCORES_HEADING, _INTRODUCTION, "\n".join(table)])
    before, after = (card[: found.start()], card[found.end() :]) if found else (card, "")
    with replacing(path) as file:
        parts = filter(None, (before.rstrip("\n"), section, after.strip("\n")))
        file.write(("\n\n".join(parts) + "\n").encode(errors="surrogateescape"))


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
