import json
import subprocess
import sys

import torch

from m3q import __version__
from tests import runs

HELP_WITHOUT_TORCH = """
import sys
from m3q.cli.app import app
app(["quantize", "--help"], standalone_mode=False)
sys.exit("torch" in sys.modules)
"""


def test_help_does_not_import_torch():
    result = subprocess.run([sys.executable, "-c", HELP_WITHOUT_TORCH], capture_output=True, text=True)
    assert result.returncode == 0
    assert "dense-bits" in result.stdout


def test_version():
    assert runs.CliRunner().invoke(runs.app, ["--version"]).stdout == f"m3q {__version__}\n"


def test_json_stdout_is_one_object_even_for_an_error(trained, tmp_path):
    run = runs.quantize(trained("m2"), tmp_path / "out", "--bits", 1, "--json", status=2)
    assert "--bits" in json.loads(run.stdout)["error"]


def test_names_from_a_checkpoint_stay_text(editable, tmp_path):
    source = editable("m2", lambda tensors: tensors.update({"[red]\x1b[2J": torch.ones(1)}))
    assert r"[red]\x1b[2J" in runs.quantize(source, tmp_path / "out", status=2).stderr
