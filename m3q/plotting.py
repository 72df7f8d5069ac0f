"""Figures as SVG, with no display and none of pyplot's global state."""

import io
from typing import Any


def figure_of(panels: int, height: float = 3.2) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 + 3 * panels, height), layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def svg_of(figure: Any) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return buffer.getvalue()
