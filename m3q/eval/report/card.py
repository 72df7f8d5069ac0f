"""`--update-card`: put a report's scores in a checkpoint's model card, as a table, a plot and the hub's metadata."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from m3q.checkpoint.card import is_own_plot, model_name
from m3q.checkpoint.source import Source
from m3q.configs.card import (
    CARD_FILE,
    FRONT_MATTER,
    KL_EXPLANATION,
    MODEL_INDEX,
    MODEL_INDEX_KEY,
    PLOT_FILE,
    PLOT_LINK,
    SCORE_ROW,
    SCORES_HEADER,
    SCORES_HEADING,
    SCORES_INTRODUCTION,
    SCORES_SECTION,
    TASKS_EXPLANATION,
    code_span,
)
from m3q.configs.evaluation import KL
from m3q.configs.progress import QUIET, Progress
from m3q.configs.stored import replacing
from m3q.errors import InputError
from m3q.eval.report.page import kl_against_size
from m3q.eval.report.rows import prompting_of, public_name, rows_of
from m3q.plotting import png_of

_REST_OF_TABLE = re.compile(r"(?:\r?\n\|[^\r\n]*)*")
_KL_ROW = f"| {code_span(KL)} "


def require_cards(sources: Sequence[Source]) -> None:
    """A rival that is on the hub, or in a GGUF file, is only plotted."""
    folders = [source.folder for source in sources if _has_own_card(source)]
    if not folders:
        raise InputError(f"--update-card needs a folder that you can write to, and {sources[0].name} is not one.")
    for plot in (folder / PLOT_FILE for folder in folders):
        if plot.exists() and not is_own_plot(plot):
            raise InputError(f"m3q did not write {plot}, and --update-card would replace it. Move it away.")


def _has_own_card(source: Source) -> bool:
    return not source.revision and source.folder.is_dir() and os.access(source.folder, os.W_OK)


def update_cards(sources: Sequence[Source], report: Mapping[str, Any], progress: Progress) -> None:
    """Each card gets its own scores, and the plot of all the report's checkpoints that have its reference."""
    entries, asked = report["checkpoints"], [Path(task).stem for task in report["settings"]["tasks"]]
    for source, entry in zip(sources, entries, strict=True):
        if not _has_own_card(source):
            progress.say(f"{source.name} is not a folder that you can write to, so its card is left alone.")
            continue
        if figure := kl_against_size([each for each in entries if each["reference"] == entry["reference"]], fewest=1):
            with replacing(source.folder / PLOT_FILE) as file:
                file.write(png_of(figure))
        add_scores(source.folder, entry, [task for task in entry["results"] if task in asked], progress)


def add_scores(
    folder: Path, entry: Mapping[str, Any], main_tasks: Sequence[str] = (), progress: Progress = QUIET
) -> None:
    """Put the scores of a report's entry in the card. No byte outside m3q's own parts changes.

    The metadata gets only the main tasks, or all if none is named: a group may have dozens of members.
    """
    path = folder / CARD_FILE
    card = path.read_bytes().decode(errors="surrogateescape") if path.is_file() else ""
    newline = "\r\n" if "\r\n" in card else "\n"
    card = _with_table(card, entry, is_own_plot(folder / PLOT_FILE), newline)
    front = FRONT_MATTER.match(card)
    if front and not re.search(r"^['\"]?model-index\b", MODEL_INDEX.sub("", front[1]), re.MULTILINE):
        results = [_hub_result(entry, task) for task in main_tasks or entry["results"]]
        card = (
            card[: front.start(1)] + _with_index(front[1], model_name(folder), results, newline) + card[front.end(1) :]
        )
    else:
        cause = "a model-index that m3q did not write" if front else "no metadata"
        progress.say(f"{path} has {cause}, so the scores are only in its table.")
    with replacing(path) as file:
        file.write(card.encode(errors="surrogateescape"))


def _with_table(card: str, entry: Mapping[str, Any], has_plot: bool, newline: str) -> str:
    against = public_name(entry["reference"], code_span) if entry["reference"] else ""
    new = [
        _line(code_span(row.task), code_span(row.metric), *row[2:], prompting_of(entry, row.task, code_span), against)
        for row in rows_of(entry["results"])
    ]
    if found := SCORES_SECTION.search(card):
        before, after, rows = card[: found.start()], card[found.end() :], (found["rows"] or "").splitlines()[1:]
        if rows and (rest := _REST_OF_TABLE.match(after)):  # the user's rows, and m3q's below them
            rows, after = rows + rest[0].splitlines()[1:], after[rest.end() :]
        if after.strip() and not after.startswith(newline * 2):  # or it would join the table
            after = newline * (2 - after.startswith(newline)) + after
    else:
        gap = 0 if not card or card.endswith(newline * 2) else 2 - card.endswith(newline)
        before, after, rows = card + newline * gap, newline, []
    replaced = tuple(f"| {code_span(task)} " for task in entry["results"])
    own = [row for row in rows if re.fullmatch(SCORE_ROW, row)]
    scores = [*(row for row in own if not row.startswith(replaced)), *new]
    are_kl = [row.startswith(_KL_ROW) for row in scores]
    parts = [SCORES_HEADING, SCORES_INTRODUCTION, *[TASKS_EXPLANATION] * (not all(are_kl))]
    parts += [KL_EXPLANATION, *[PLOT_LINK] * has_plot] if any(are_kl) else []
    table = newline.join([*SCORES_HEADER, *scores, *(row for row in rows if row not in own)])
    return before + (newline * 2).join([*parts, table]) + after


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _hub_result(entry: Mapping[str, Any], task: str) -> dict[str, Any]:
    """An entry of `model-index`. The hub shows only names beside a score, so they say how it was measured."""
    result = entry["results"][task]
    if task == KL:
        scores = {"kl_divergence": result["mean"], "top1_agreement": result["top1_agreement"]}
        title, amount = f"KL from {public_name(entry['reference'])}", f"{result['tokens']:,} tokens"
    else:
        scores = {name: each["candidate"] for name, each in result["metrics"].items()}
        title, amount = task, f"{result['samples']:,} samples"
    how = ", ".join(filter(None, [prompting_of(entry, task), amount]))
    return {
        "task": {"type": "text-generation"},
        "dataset": {"type": re.sub(r"[^\w.-]", "_", task, flags=re.ASCII), "name": _one_line(f"{title} ({how})")},
        "metrics": [
            {"type": _one_line(name.partition(",")[0]), "name": _one_line(name), "value": float(f"{value:.4g}")}
            for name, value in scores.items()
            if math.isfinite(value)
        ],
    }


def _one_line(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def _with_index(metadata: str, name: str, results: Sequence[Mapping[str, Any]], newline: str) -> str:
    """Replace these results in m3q's own `model-index`, which has a line for each."""
    found = MODEL_INDEX.search(metadata)
    replaced = tuple(f"  - {_flow({'dataset': {'type': each['dataset']['type']}})[:-2]}," for each in results)
    lines = [line for line in (found["results"] if found else "").splitlines() if not line.startswith(replaced)]
    lines += [f"  - {_flow({'dataset': each['dataset'], **each})}" for each in results if each["metrics"]]
    index = "".join(line + newline for line in [MODEL_INDEX_KEY, f'- name: "{name}"', "  results:", *lines])
    return MODEL_INDEX.sub("", metadata) + (index if lines else "")


def _flow(value: Mapping[str, Any]) -> str:
    return yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=math.inf).strip()
