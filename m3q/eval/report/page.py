"""The report as one HTML file with its plots. Every text is escaped, and the page may run and fetch nothing."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.resources import files
from itertools import cycle, product
from pathlib import PurePath
from typing import Any

from jinja2 import Environment, StrictUndefined

from m3q.configs.budget import Cache
from m3q.configs.evaluation import KL
from m3q.configs.units import size_text
from m3q.eval.report.rows import (
    HEADINGS,
    checkpoint_names,
    comparison_table,
    format_of,
    prompting_of,
    public_name,
    rows_of,
)
from m3q.models.index import ModelIndex
from m3q.plotting import COLOURS, Point, add_legend, figure_of, kl_plot, svg_of

_LONGEST_TEXT = 6000
_UNITS = {"GB": 1e9, "MB": 1e6, "kB": 1e3}
_WIDTH_COLOURS: dict[float, str]
_WIDTH_COLOURS = {2: "#d55e00", 3: "#f0c571", 4: "#56b4e9", 8: "#0b4f8a", 16: "#888888", 32: "#333333"}
_WIDTH_COLOURS |= {1.5: "#8c2d04", 2.5: "#e6953a", 3.5: "#b5dcc0", 5: "#3f97d1", 6: "#2975b0"}


def render_page(report: Mapping[str, Any], indexes: Sequence[ModelIndex], plot: Any) -> str:
    """`plot` is the figure from `kl_against_size`, if there is one."""
    entries, pictures = report["checkpoints"], {}
    names = checkpoint_names(entries)
    if KL in report["results"]:
        pictures["Error by layer"] = error_by_layer(
            dict(zip(names, (each["results"][KL] for each in entries), strict=True))
        )
    for name, index in zip(names, indexes, strict=True):
        if len(entries) == 1 or len({index.bits(stored) for stored in index.experts}) > 1:
            pictures[f"Bit widths of {name}"] = width_map(index)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"size": size_text, "table": _table, "clipped": _clipped, "name": public_name}
    environment.filters |= {
        "without_paths": partial(_without_paths, entries),
        "base64": lambda svg: b64encode(svg).decode(),
    }
    template = environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
    comparison = {"comparison": _without_empty_columns(comparison_table(report)), "plot": plot and svg_of(plot)}
    return template.render(report, **comparison, names=names, pictures=pictures, footer=_footer(report))


def _footer(report: Mapping[str, Any]) -> list[str]:
    """The settings that were given, and the libraries' versions."""
    parts = [f"{KL} on {kl['text']}, in {kl['precision']['compared']}"] if (kl := report["results"].get(KL)) else []
    settings: dict[str, Any] = dict(report["settings"], tasks=None)
    settings["context"] = ", ".join(map(str, settings["context"]))
    settings["seed"] = settings["seed"] if settings["seed"] or settings["temperature"] else None
    parts += [f"{key} {value}" for key, value in settings.items() if value not in (None, "", Cache.AUTO)]
    return parts + [f"{name} {version}" for name, version in report["versions"].items()]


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
    return _without_empty_columns(rows)


def _without_empty_columns(rows: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    return list(zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True))


def _clipped(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[… the sample log has the rest …]\n{text[-half:]}"


def width_map(index: ModelIndex) -> bytes:
    from matplotlib.patches import Patch

    layers, experts = index.architecture.moe_layers, index.architecture.experts
    widths, (figure, panels) = [index.bit_widths(layer) for layer in layers], figure_of(2, height=4)
    colours = _colours_of(sorted({bits for row in widths for column in row.values() for bits in column}))
    for panel, (key, title) in zip(panels, {"gate_up_bits": "Gate and up", "down_bits": "Down"}.items(), strict=True):
        pixels = [[colours[bits] for bits in row[key]] for row in widths]
        panel.imshow(
            pixels, aspect="auto", interpolation="none", extent=(-0.5, experts - 0.5, layers[-1] + 0.5, layers[0] - 0.5)
        )
        panel.set(title=title, xlabel="Expert", ylabel="Layer")
        panel.locator_params(integer=True)
    patches = [Patch(color=colour, label=f"{bits:g} bits") for bits, colour in colours.items()]
    figure.legend(handles=patches, loc="outside right upper")
    return svg_of(figure)


def _colours_of(widths: Sequence[float]) -> dict[float, tuple[float, ...]]:
    """m3q's own widths keep their colours from page to page. Others, such as GGUF's, are spread over a scale."""
    from matplotlib import colormaps
    from matplotlib.colors import to_rgb

    if all(bits in _WIDTH_COLOURS for bits in widths):
        return {bits: to_rgb(_WIDTH_COLOURS[bits]) for bits in widths}
    return {bits: to_rgb(colormaps["viridis"]((rank + 0.5) / len(widths))) for rank, bits in enumerate(widths)}


def error_by_layer(results: Mapping[str, Mapping[str, Any]]) -> bytes:
    """Plot each named result. A figure that was not compared leaves a gap."""
    from matplotlib.ticker import PercentFormatter

    figure, panels = figure_of(2, height=3.6)
    floor = next(iter(results.values()))["noise_floor"]
    titles = {"output_error": "Relative error of the layer's output", "routing_changed": "Routing choices changed"}
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        for result, (style, colour) in zip(results.values(), cycle(product(("-", ":"), COLOURS)), strict=False):
            panel.plot([layer[key] for layer in result["layers"]], linestyle=style, color=colour, marker=".")
        panel.plot([layer[key] for layer in floor["layers"]], color="#777777", linestyle="--")
        panel.set(title=title, xlabel="Layer", ylim=(0, None))
        panel.locator_params(axis="x", integer=True)
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    panels[1].sharex(panels[0])  # a dense layer has no routing
    add_legend(figure, list(zip(panels[0].lines, [*results, "Noise floor"], strict=True)))
    return svg_of(figure)


def kl_against_size(entries: Sequence[Mapping[str, Any]], fewest: int = 2) -> Any:
    """The figure that compares a report's checkpoints, or None unless the `fewest` have a KL."""
    if len(entries) < fewest or KL not in entries[0]["results"]:
        return None
    largest = max(entry["total_bytes"] for entry in entries)
    unit, scale = next(((unit, scale) for unit, scale in _UNITS.items() if largest >= scale), ("bytes", 1))
    references, points = dict.fromkeys(public_name(entry["reference"]) for entry in entries), []
    for name, entry in zip(checkpoint_names(entries), entries, strict=True):
        result, format = entry["results"][KL], format_of(entry)
        series = f"{format}, from {public_name(entry['reference'])}" if len(references) > 1 else format
        points.append(
            Point(f"{name}\n{format}", series, entry["total_bytes"] / scale, result["mean"], result["interval"])
        )
    first = entries[0]["results"][KL]
    title = f"KL from {' or '.join(references)}\n{first['tokens']:,} tokens of {first['text']}, with 95% intervals"
    floor = first["noise_floor"]["mean"] if len(references) == 1 else None  # each has its own
    return kl_plot(points, f"Size of the weights, {unit}", title=title, floor=floor)
