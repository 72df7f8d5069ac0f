"""Figures as SVG or PNG, with no display and none of pyplot's global state."""

import io
import math
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

COLOURS = ("#0067a5", "#c85200", "#00815d", "#a8508a", "#8f6b00", "#5b4bb7", "#333333")  # dark enough for text
_MARKERS = "osD^vP"
_FONT = "DejaVu Sans"  # it comes with matplotlib
_BACKDROP = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.5}
_LABEL_CHARS = 36  # in a line
# Lengths are in points, which are the figure's pixels while it is laid out.
_POINTS_PER_INCH = 72
_GAP, _LONG_GAPS = 6, (16, 28, 44, 64, 90, 125, 170)  # from a point to its label; a long one gets a line
_DIRECTIONS = [(math.cos(turn * math.pi / 8), math.sin(turn * math.pi / 8)) for turn in range(16)]
_MARKER_RADIUS, _PADDING = 4, 2


class Point(NamedTuple):
    label: str  # may be empty, or have several lines
    series: str
    x: float
    y: float
    interval: Sequence[float] | None = None  # of y


def figure_of(panels: int, height: float = 3.2) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 + 3 * panels, height), layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def svg_of(figure: Any) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return buffer.getvalue()


def png_of(figure: Any) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=2 * _POINTS_PER_INCH, metadata={"Software": "m3q"})
    return buffer.getvalue()


def kl_plot(points: Sequence[Point], x_title: str, *, title: str = "", floor: float | None = None) -> Any:
    """Plot KL on a log scale, with a line through each series and a label beside each point.

    The figure grows until every label has a place of its own. `floor` is drawn as the noise floor.
    """
    if not np.isfinite([(point.x, point.y) for point in points]).all():
        raise ValueError("A point is not finite.")
    scale = 1.0
    while True:
        figure, panel = _draw_points(points, x_title, title, floor, scale)
        crossings = _place_labels(panel, points, scale)
        if crossings == 0 or (crossings is not None and scale > 1):
            return figure
        scale *= 1.3


def _draw_points(
    points: Sequence[Point], x_title: str, title: str, floor: float | None, scale: float
) -> tuple[Any, Any]:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    layout = ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.08)
    figure = Figure(figsize=(9 * scale, 5.4 * scale), dpi=_POINTS_PER_INCH, layout=layout)
    panel = FigureCanvasAgg(figure).figure.subplots()
    legend = []
    for number, series in enumerate(dict.fromkeys(point.series for point in points)):
        own = sorted((point for point in points if point.series == series), key=lambda point: point.x)
        colour, marker = COLOURS[number % len(COLOURS)], _MARKERS[number % len(_MARKERS)]
        (line,) = panel.plot([each.x for each in own], [each.y for each in own], color=colour, marker=marker, zorder=3)
        legend.append((line, series))
        for point in own:
            if point.interval:
                panel.plot([point.x] * 2, point.interval, color=colour, linewidth=1, alpha=0.6)
    if floor:
        legend.append((panel.axhline(floor, color="#777777", linestyle="--", linewidth=1), "Noise floor"))
    _scale_for_kl(panel, [y for line in panel.lines for y in line.get_ydata()])
    panel.margins(0.15, 0.15)
    panel.autoscale_view()
    panel.set_autoscale_on(False)
    panel.xaxis.label.set(**literal(x_title, 90))
    panel.set_ylabel("Mean KL, nats a token (lower is better)")
    panel.title.set(**literal(title, 80), fontsize=11)
    panel.grid(color="#e8e8e8", which="both", linewidth=0.6)
    panel.spines[["top", "right"]].set_visible(False)
    add_legend(figure, legend)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # the labels are placed for this layout
    return figure, panel


def _scale_for_kl(panel: Any, values: Sequence[float]) -> None:
    """Each bit divides KL by about four, so the scale is logarithmic. It ends in a linear part if a KL is 0."""
    from matplotlib.ticker import LogLocator, NullFormatter

    least, most = min((y for y in values if y > 0), default=1.0), max(values)
    if min(values) <= 0:
        panel.set_yscale("symlog", linthresh=10 ** math.floor(math.log10(least)), linscale=0.5)
    else:
        panel.set_yscale("log")
        steps = range(1, 10) if most < 4 * least else (1, 2, 5) if most < 1000 * least else (1,)
        panel.yaxis.set_major_locator(LogLocator(subs=steps))
    panel.yaxis.set_major_formatter(lambda y, _: f"{y:g}" if y >= 0 else "")
    panel.yaxis.set_minor_formatter(NullFormatter())


def add_legend(figure: Any, entries: Sequence[tuple[Any, str]]) -> None:
    """Name some lines below the plot, in as many columns as fit."""
    texts = [literal(name, _LABEL_CHARS) for _, name in entries]
    longest = max(len(line) for text in texts for line in text["text"].split("\n"))
    columns = max(int(11 * figure.get_figwidth() / (longest + 7)), 1)
    lines, blanks = [line for line, _ in entries], ["."] * len(entries)
    legend = figure.legend(lines, blanks, loc="outside lower center", ncols=columns, frameon=False)
    for shown, text in zip(legend.get_texts(), texts, strict=True):
        shown.set(**text)
    rows = math.ceil(len(entries) / columns) * max(text["text"].count("\n") + 1 for text in texts)
    figure.set_figheight(figure.get_figheight() + 0.2 * (rows - 1))


def literal(text: str, width: int) -> dict[str, Any]:
    """The properties that draw a user's text as it is, in lines of `width`. What no font here has is escaped."""
    from matplotlib import font_manager

    families, missing = [_FONT], {char for char in text if not char.isascii()}
    fonts = [font for font in font_manager.fontManager.ttflist if (font.weight, font.style) == (400, "normal")]
    for font in sorted(fonts, key=lambda font: (font.name != _FONT, font.name)):
        if missing and "Last Resort" not in font.name:  # which has a box for every character
            with suppress(OSError, RuntimeError):  # it has been removed since matplotlib listed it
                known = font_manager.get_font(font.fname).get_charmap()
                if found := {char for char in missing if ord(char) in known}:
                    families, missing = [*families, font.name], missing - found
    shown = "".join(
        char if char == "\n" or (char.isprintable() and char not in missing) else ascii(char)[1:-1] for char in text
    )
    wrapped = "\n".join(textwrap.fill(line, width) for line in shown.split("\n"))
    return {"text": wrapped, "fontfamily": families, "parse_math": False, "usetex": False}


def _place_labels(panel: Any, points: Sequence[Point], scale: float) -> int | None:
    """Put each label at the nearest spot that covers no label or point and, if it can be, no line.

    Returns how often a line crosses a label, or None if one has no place.
    """
    from matplotlib.transforms import Bbox

    spots = panel.transData.transform([(point.x, point.y) for point in points])
    markers, labels = [Bbox([spot, spot]).padded(_MARKER_RADIUS) for spot in spots], list[Any]()
    drawn = (line.get_transform().transform(line.get_xydata()) for line in panel.lines)
    ink = np.concatenate([spots, *(_dots(*ends) for line in drawn for ends in pairwise(line))])
    crowding = (np.linalg.norm(spots[:, None] - spots, axis=2) < 60).sum(1)
    gaps, series, total = (_GAP, *(scale * gap for gap in _LONG_GAPS)), [*dict.fromkeys(p.series for p in points)], 0
    for number in np.argsort(-crowding, kind="stable"):
        point, spot = points[number], spots[number]
        if not point.label:
            continue
        text = panel.text(0, 0, "", ha="center", va="center", fontsize=9, zorder=4, bbox=_BACKDROP)
        text.set(**literal(point.label, _LABEL_CHARS), color=COLOURS[series.index(point.series) % len(COLOURS)])
        half = text.get_window_extent().size / 2 + _PADDING
        choices = []
        for gap, direction in product(gaps, np.array(_DIRECTIONS)):
            end = spot + gap * direction
            centre = end + half * np.clip(3 * direction, -1, 1)
            box = Bbox([centre - half, centre + half])
            if not _inside(box.get_points(), panel.bbox).all() or box.count_overlaps(markers + labels):
                continue
            leader = _dots(spot, end)
            crossings = int(_inside(ink, box).any()) + sum(_inside(leader, other).any() for other in labels)
            # Beside another's point, a label needs its line to say whose it is.
            is_plain = gap == _GAP and box.padded(gap).count_overlaps(markers) == 1
            if is_plain or gap > _GAP:
                choices.append((crossings, gap, is_plain, centre, box, leader))
        if not choices:
            return None
        crossings, _, is_plain, centre, box, leader = min(choices, key=lambda choice: choice[:2])
        total += int(crossings)
        to_data = panel.transData.inverted().transform
        text.set_position(to_data(centre))
        labels.append(box)
        if not is_plain:
            panel.plot(*to_data(leader[[0, -1]]).T, color="#999999", linewidth=0.6)
            ink = np.concatenate([ink, leader])
    return total


def _dots(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Points along a line, closer together than a label is high."""
    return np.linspace(start, end, int(np.linalg.norm(end - start) / 3) + 2)


def _inside(dots: np.ndarray, box: Any) -> np.ndarray:
    return ((dots >= box.min) & (dots <= box.max)).all(1)
