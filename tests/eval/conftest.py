import pytest

from m3q.eval.report import page

_DRAWN = {}


@pytest.fixture(autouse=True)
def _each_width_map_drawn_once(monkeypatch):
    """Drawing it is a quarter of a tiny evaluation."""
    draw = page.width_map

    def remembered(index):
        key = str([index.bit_widths(layer) for layer in index.architecture.moe_layers])
        if key not in _DRAWN:
            _DRAWN[key] = draw(index)
        return _DRAWN[key]

    monkeypatch.setattr(page, "width_map", remembered)


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(page, "error_by_layer", lambda _: b"")
    monkeypatch.setattr("m3q.eval.report.content.kl_against_size", lambda _: None)
