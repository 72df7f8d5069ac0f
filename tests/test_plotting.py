from itertools import combinations

import pytest

from m3q.plotting import Point, kl_plot, png_of

NAMES = ["$x^$ costs $5", "_private", "模型\x1b<b>", "a-very-long-name-" * 9, *(f"owner/copy-{n}" for n in range(8))]


@pytest.mark.filterwarnings("error")  # matplotlib warns of a glyph that it draws as a box
def test_labels_are_whole_and_apart_even_where_points_coincide():
    points = [Point(name, f"_format {n % 2}", 3 + n // 10, 0.1 * (n < 11)) for n, name in enumerate(NAMES)]
    figure = kl_plot(points, "Stored bits", floor=1e-4)
    (panel,) = figure.axes
    boxes = [text.get_window_extent() for text in panel.texts]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(panel.bbox.contains(*corner) for box in boxes for corner in box.get_points())
    shown = {text.get_text().replace("\n", "") for text in panel.texts}
    assert len(shown) == len(NAMES) and shown >= {name for name in NAMES if name.isascii()}
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_format 0", "_format 1", "Noise floor"]
    assert [len(line.get_xdata()) for line in panel.lines[:2]] == [6, 6]
    assert png_of(figure).startswith(b"\x89PNG")
