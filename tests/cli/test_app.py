import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import torch
from typer.main import get_command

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


@pytest.mark.parametrize("name", get_command(runs.app).commands)
def test_help_has_every_flag_in_a_group_and_examples_that_parse(name):
    command, shown = get_command(runs.app).commands[name], runs.command(name, "--help").stdout
    flags = [flag for each in command.params for flag in each.opts if flag.startswith("--")]
    assert all(re.search(rf"^  (-\w, )?{flag}\s", shown, re.MULTILINE) for flag in flags)
    assert not re.search(r"<bool>|<list", shown) and re.search(r"^  --json  +Print", shown, re.MULTILINE)
    assert len(re.findall(r"^  -", shown.partition("\nGeneral:")[2], re.MULTILINE)) in range(3, 9), "name a group"
    examples = re.findall(rf"^  m3q {name} (.*)", shown, re.MULTILINE)
    assert examples and all(command.make_context(name, shlex.split(words)).params for words in examples)


def test_no_summary_of_a_command_is_cut_off():
    assert "...\n" not in runs.command("--help").stdout.partition("Commands:")[2]


def test_plan_refuses_several_sizes():
    assert "one size at a time" in runs.command("plan", "--bits", "2.5,3.2", status=2).stderr


def test_version():
    assert runs.CliRunner().invoke(runs.app, ["--version"]).stdout == f"m3q {__version__}\n"


def test_json_stdout_is_one_object_even_for_an_error(trained, tmp_path):
    run = runs.quantize(trained("m2"), tmp_path / "out", "--bits", 1, "--json", status=2)
    assert "--bits" in json.loads(run.stdout)["error"]


def test_names_from_a_checkpoint_stay_text(editable, tmp_path):
    source = editable("m2", lambda tensors: tensors.update({"[red]\x1b[2J": torch.ones(1)}))
    assert r"[red]\x1b[2J" in runs.quantize(source, tmp_path / "out", status=2).stderr


@pytest.mark.parametrize(
    "words", [("--bits", "three"), ("--no-such-flag",), ("https://me:hunter22@host/x", "--bits", 3)]
)
def test_json_stdout_is_one_object_for_a_flag_that_does_not_parse_and_has_no_password(words):
    error = json.loads(runs.command("plan", *words, "--json", status=2).stdout)["error"]
    assert error and "hunter22" not in error


def test_shell_completion_offers_commands_flags_and_choices():
    def offered(line):
        words = {"_M3Q_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1)}
        return subprocess.check_output([sys.executable, "-m", "m3q"], env=os.environ | words, text=True).split()

    assert offered("m3q qu") == ["quantize"]
    assert offered("m3q quantize --max-") == ["--max-memory", "--max-disk"]
    assert offered("m3q convert --target nv") == ["nvfp4"]


@pytest.mark.parametrize(
    ("words", "missing", "advice"),
    [
        (("serve",), "shutil.which", "vllm"),
        (("eval", "--tasks", "needle", "--backend", "vllm"), "m3q.eval.backends.choice.find_spec", "vllm"),
    ],
)
def test_missing_extra_names_its_install_command(trained, tmp_path, monkeypatch, words, missing, advice):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(missing, lambda *_, **__: None)
    assert f"pip install 'm3q[{advice}]'" in runs.command(*words, trained("m2"), status=2).stderr


def test_only_quantize_runs_under_torchrun(monkeypatch):
    for name in (
        "TORCHELASTIC_RUN_ID",
        "WORLD_SIZE",
        "RANK",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "TORCHELASTIC_RESTART_COUNT",
    ):
        monkeypatch.setenv(name, "2")
    assert "Only quantize" in runs.command("inspect", status=2).stderr
