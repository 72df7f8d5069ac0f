"""The report as one HTML file with its plots. Every text is escaped, and the page may run and fetch nothing."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from jinja2 import Environment, StrictUndefined

from m3q.configs.evaluation import KL
from m3q.configs.units import size_text
from m3q.eval.report.rows import HEADINGS, prompting_of, public_name, rows_of
from m3q.models.index import ModelIndex
from m3q.plotting import figure_of, svg_of

_LONGEST_TEXT = 6000
_WIDTH_COLOURS: dict[float, str]
_WIDTH_COLOURS = {2: "#d55e00", 3: "#f0c571", 4: "#56b4e9", 8: "#0b4f8a", 16: "#888888", 32: "#333333"}
_WIDTH_COLOURS |= {1.5: "#8c2d04", 2.5: "#e6953a", 3.5: "#b5dcc0"}


def render_page(report: Mapping[str, Any], surveys: Sequence[ModelIndex]) -> str:
    entries, pictures = report["checkpoints"], {}
    if kls := [entry["results"][KL] for entry in entries if KL in entry["results"]]:
        if len(kls) > 1:
            pictures["KL against size"] = kl_against_size([entry["total_bytes"] for entry in entries], kls)
        pictures["Error by layer"] = error_by_layer(kls)
    for number, index in enumerate(surveys[: len(entries)], 1):
        if index.architecture.moe_layers:
            pictures[f"Widths of checkpoint {number}"] = width_map(index)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"size": size_text, "table": _table, "clipped": _clipped, "name": public_name}
    environment.filters["without_paths"] = partial(_without_paths, entries)
    template = environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
    encoded = {title: b64encode(svg).decode() for title, svg in pictures.items()}
    return template.render(report, pictures=encoded)


def _without_paths(entries: Sequence[Mapping[str, Any]], text: str) -> str:
    """Shorten each local folder in a sentence to its name, since the page is made to be shared."""
    models = [model for entry in entries for model in (entry, entry["reference"]) if model]
    paths = {path for model in models for path in (model["name"], model["adapter"]) if path and path.startswith("/")}
    for path in sorted(paths, key=len, reverse=True):
        text = text.replace(path, PurePath(path).name)
    return text


def _table(entry: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """The headings come first. A task is named on its main row alone, and an empty column is left out."""
    rows = [(*HEADINGS, "Prompts")]
    for task, result in entry["results"].items():
        main, *others = rows_of({task: result})
        rows += [(*main, prompting_of(entry, task)), *(("", *row[1:], "") for row in others)]
    return list(zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True))


def _clipped(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[… the sample log has the rest …]\n{text[-half:]}"


def width_map(index: ModelIndex) -> bytes:
    from matplotlib.colors import to_rgb
    from matplotlib.patches import Patch

    layers, experts = index.architecture.moe_layers, index.architecture.experts
    widths, (figure, panels) = [index.bit_widths(layer) for layer in layers], figure_of(2, height=4)
    for panel, (key, title) in zip(panels, {"gate_up_bits": "Gate and up", "down_bits": "Down"}.items(), strict=True):
        pixels = [[to_rgb(_WIDTH_COLOURS[bits]) for bits in row[key]] for row in widths]
        panel.imshow(
            pixels, aspect="auto", interpolation="none", extent=(-0.5, experts - 0.5, layers[-1] + 0.5, layers[0] - 0.5)
        )
        panel.set(title=title, xlabel="Expert", ylabel="Layer")
        panel.locator_params(integer=True)
    used = sorted({bits for row in widths for column in row.values() for bits in column})
    figure.legend(handles=[Patch(color=_WIDTH_COLOURS[b], label=f"{b} bits") for b in used], loc="outside right upper")
    return svg_of(figure)


def error_by_layer(results: Sequence[Mapping[str, Any]]) -> bytes:
    """Checkpoints go by their numbers on the page, so that no name is drawn."""
    from matplotlib.ticker import PercentFormatter

    figure, panels = figure_of(2, height=3.6)
    titles = {"output_error": "Relative error of the layer's output", "routing_changed": "Routing choices changed"}
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        for number, result in enumerate(results, 1):
            panel.plot([layer[key] for layer in result["layers"]], marker=".", label=f"Checkpoint {number}")
        panel.plot([layer[key] for layer in results[0]["noise_floor"]["layers"]], "k--", label="Noise floor")
        panel.set(title=title, xlabel="Layer", ylim=(0, None))
        panel.locator_params(axis="x", integer=True)
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    panels[1].sharex(panels[0])  # a dense layer has no routing
    figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=5, frameon=False)
    return svg_of(figure)


def kl_against_size(sizes: Sequence[int], results: Sequence[Mapping[str, Any]]) -> bytes:
    figure, (panel,) = figure_of(1, height=3.6)
    floor = results[0]["noise_floor"]["mean"]
    for number, (size, result) in enumerate(zip(sizes, results, strict=True), 1):
        (point,) = panel.plot(size, result["mean"], "o", markersize=8)
        panel.vlines(size, *(result["interval"] or [result["mean"]] * 2), color=point.get_color())
        panel.annotate(f"Checkpoint {number}", (size, result["mean"]), xytext=(8, 3), textcoords="offset points")
    panel.axhline(floor, color="k", linestyle="--", label="Noise floor")
    # Each bit divides KL by about four, and the floor is far below.
    panel.set_yscale("log" if min(floor, *(result["mean"] for result in results)) > 0 else "linear")
    panel.margins(0.3, 0.1)
    panel.set(xlabel="Size", ylabel="Mean KL, nats a token")
    panel.locator_params(axis="x", nbins=6)
    panel.xaxis.set_major_formatter(lambda size, _: size_text(size) if size > 0 else "")
    figure.legend(loc="outside upper right", frameon=False)
    return svg_of(figure)
