"""Each row of m3q's table of families, by the name of its tiny config: "m3" stands for `tiny.m3_config`."""

from m3q.models.families import table
from tests import tiny

_NAMES = {
    make()["model_type"]: name.removesuffix("_config")
    for name, make in vars(tiny).items()
    if name.endswith("_config") and not name.startswith("_")
}


def _name_of(family):
    model_type = family.model_types[0]
    assert model_type in _NAMES, f"tests/tiny.py needs a function `NAME_config` whose model_type is {model_type}."
    return _NAMES[model_type]


FAMILIES = [_name_of(family) for family in table.FAMILIES]
