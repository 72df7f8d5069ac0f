from functools import cache

import pytest

from tests import runs

RECIPES = {
    "mixed": (),
    "by layer": ("--mix", "layer", "--bits", 3.5, "--dense-bits", 16),
    "by layer, dense 8": ("--mix", "layer", "--bits", 3.5),
}


@pytest.fixture(scope="session")
def made(trained, tmp_path_factory):
    """`made("m3", "mixed")` is a `quantize` output, and `made("m3", "mixed", target, *flags)` its conversion.

    With None for the recipe, the source itself is converted. Do not change the folders.
    """

    @cache
    def folder_of(family, recipe, *conversion):
        output = tmp_path_factory.mktemp("made") / "out"
        if conversion:
            return runs.convert(folder_of(family, recipe), output, *conversion).folder
        if recipe is None:
            return trained(family)
        return runs.quantize(trained(family), output, "--effort", "rtn", *RECIPES[recipe], calibrated=False).folder

    return folder_of
