import gc
import json
import os
import shutil
from functools import cache

import pytest
import torch
from filelock import FileLock

os.environ["HF_HUB_OFFLINE"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Test processes run side by side, and busy threads slow each other badly.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# With torch and transformers loaded, every full collection walks a million objects.
gc.set_threshold(50_000, 20, 20)

RECIPES = {
    "mixed": (),
    "auto": ("--dense-bits", "auto"),
    "narrow": ("--bits", 2.2, "--dense-bits", 2),
    "by layer": ("--mix", "layer", "--bits", 3.5, "--dense-bits", 16),
    "by layer, dense 8": ("--mix", "layer", "--bits", 3.5, "--dense-bits", 8),
}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("M3Q_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """`trained("m3")` is the folder of a tiny checkpoint, built once for all workers. Do not change it."""
    from tests import tiny

    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def folder_of(family):
        folder = root / f"tiny-{family}"
        with FileLock(root / f"{family}.lock"):
            if not folder.exists():
                tiny.build(folder, getattr(tiny, f"{family}_config")())
        return folder

    return folder_of


@pytest.fixture
def editable(trained, tmp_path):
    """`editable("m3", change)` is a private copy, after `change(tensors)`."""
    from tests import tiny

    def copy_of(family, change=None, name="source", **config_changes):
        folder = shutil.copytree(trained(family), tmp_path / name)
        if change:
            tensors = tiny.read(folder)
            change(tensors)
            tiny.save(folder, tensors)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | config_changes))
        return folder

    return copy_of


@pytest.fixture(scope="session")
def made(trained, tmp_path_factory):
    """`made("m3", "mixed")` is a `quantize` output, and `made("m3", "mixed", target, *flags)` its conversion.

    With None for the recipe, the source itself is converted. Do not change the folders.
    """
    from tests import runs

    @cache
    def folder_of(family, recipe, *conversion):
        output = tmp_path_factory.mktemp("made") / "out"
        if conversion:
            return runs.convert(folder_of(family, recipe), output, *conversion).folder
        if recipe is None:
            return trained(family)
        return runs.quantize(trained(family), output, "--effort", "rtn", *RECIPES[recipe], calibrated=False).folder

    return folder_of


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from tests.hub import serving

    with serving(tmp_path / "hf", monkeypatch) as server:
        yield server


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def triton_kernels():
    """Compiled on a GPU, and in Triton's interpreter on a CPU."""
    pytest.importorskip("triton")
    return pytest.importorskip("m3q.kernels.tuning_triton")
