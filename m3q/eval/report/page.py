"""The report as one HTML file. Every text is escaped, and the page may run and fetch nothing."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from m3q.configs.evaluation import KL
from m3q.configs.units import size_text
from m3q.eval.report import plots
from m3q.eval.report.rows import HEADINGS, prompting_of, rows_of
from m3q.models.survey import Survey

_LONGEST_TEXT = 6000


def render_page(report: Mapping[str, Any], surveys: Sequence[Survey]) -> str:
    entries, pictures = report["checkpoints"], {}
    if kls := [entry["results"][KL] for entry in entries if KL in entry["results"]]:
        if len(kls) > 1:
            pictures["KL against size"] = plots.kl_against_size([entry["total_bytes"] for entry in entries], kls)
        pictures["Error by layer"] = plots.error_by_layer(kls)
    for number, survey in enumerate(surveys[: len(entries)], 1):
        if survey.architecture.moe_layers:
            pictures[f"Widths of checkpoint {number}"] = plots.width_map(survey)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"size": size_text, "table": _table, "clipped": _clipped}
    template = environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
    encoded = {title: b64encode(svg).decode() for title, svg in pictures.items()}
    return template.render(report, pictures=encoded)


def _table(results: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """The headings come first. A task is named on its main row alone, and an empty column is left out."""
    rows = [(*HEADINGS, "Prompts")]
    for task, result in results.items():
        main, *others = rows_of({task: result})
        rows += [(*main, prompting_of(result)), *(("", *row[1:], "") for row in others)]
    return list(zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True))


def _clipped(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[… the sample log has the rest …]\n{text[-half:]}"
