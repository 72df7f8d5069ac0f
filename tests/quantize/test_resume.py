"""Kills, full disks and second runs: nothing finished is lost, and nothing unfinished looks finished."""

import errno
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from m3q.checkpoint.work import WorkFolder
from m3q.tuning import m3q_engine
from tests import runs
from tests.runs import quantize

SMALL = ("--samples", 4)
KILLED_AFTER_LAYER_0 = """
import os, signal
from m3q.checkpoint.work import Store
from m3q.cli.app import main

def save_then_die(store, name, content, save=Store.save_record):
    save(store, name, content)
    if name == "layers/report-0.json":
        os.kill(os.getpid(), signal.SIGKILL)

Store.save_record = save_then_die
main()
"""


@pytest.fixture
def tuned_layers(monkeypatch):
    indices, tune = [], m3q_engine.tune_layer

    def spy(task, *rest):
        indices.append(task.layer.index)
        return tune(task, *rest)

    monkeypatch.setattr(m3q_engine, "tune_layer", spy)
    return indices


class FailingRenames:
    """Every durable step ends in a rename. This fails the nth, or the first to a given name, and all after it."""

    def __init__(self, patch, at):
        self.count, self.failed, replace = 0, False, Path.replace

        def replace_or_fail(path, target):
            self.failed |= at in (self.count, target.name)
            self.count += 1
            if self.failed:
                raise OSError(errno.ENOSPC, "No space left on device")
            return replace(path, target)

        patch.setattr(Path, "replace", replace_or_fail)


def test_killed_run_goes_on_to_the_same_bytes_and_never_mixes_settings(trained, tmp_path, tuned_layers):
    source, output = trained("m3"), tmp_path / "out"
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_LAYER_0, *runs.arguments(source, output)])
    assert killed.returncode == -signal.SIGKILL
    assert not (output / "config.json").exists()
    other = shutil.copytree(output, tmp_path / "other")

    assert "bits was 3.2, and is now 4.0" in quantize(source, output, "--bits", 4, status=2).stderr
    resumed = quantize(source, output)
    assert tuned_layers == [1, 2]
    assert "Measuring" not in resumed.stderr
    assert runs.contents(output) == runs.contents(quantize(source, tmp_path / "unbroken").folder)

    quantize(source, other, "--bits", 4, "--overwrite")
    assert runs.contents(other) == runs.contents(quantize(source, tmp_path / "four", "--bits", 4).folder)


@pytest.mark.parametrize("phase", range(4))
def test_failure_at_every_durable_step_loses_nothing(trained, tmp_path, monkeypatch, phase):
    source = trained("m2")
    with monkeypatch.context() as patch:
        renames = FailingRenames(patch, at=None)
        expected = runs.contents(quantize(source, tmp_path / "unbroken", *SMALL).folder)
    assert renames.count > 30

    for step in range(phase, renames.count, 4):
        output = tmp_path / f"out-{step}"
        with monkeypatch.context() as patch:
            FailingRenames(patch, at=step)
            assert "disk is full" in quantize(source, output, *SMALL, status=1).stderr
        assert not (output / "config.json").exists()
        quantize(source, output, *SMALL)
        assert runs.contents(output) == expected, step


def test_full_disk_at_the_last_write_needs_no_more_tuning(trained, tmp_path, monkeypatch, tuned_layers):
    with monkeypatch.context() as patch:
        FailingRenames(patch, at="m3q-manifest.json")
        quantize(trained("m2"), tmp_path / "out", *SMALL, status=1)
    quantize(trained("m2"), tmp_path / "out", *SMALL)
    assert tuned_layers == [0, 1]


def test_ctrl_c_says_how_to_go_on(trained, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(m3q_engine, "tune_layer", interrupt)
    assert "run the same command" in quantize(trained("m2"), tmp_path / "out", *SMALL, status=130).stderr


def test_finished_result_is_kept_until_its_replacement_is_complete(trained, tmp_path, monkeypatch, tuned_layers):
    output = quantize(trained("m3"), tmp_path / "out", *SMALL).folder
    (output / "notes.txt").write_text("mine")
    first = runs.contents(output)
    assert "already holds" in quantize(trained("m3"), output, *SMALL).stderr
    assert "--overwrite" in quantize(trained("m2"), output, *SMALL, status=2).stderr
    assert runs.contents(output) == first
    assert tuned_layers == [0, 1, 2]

    with monkeypatch.context() as patch:
        FailingRenames(patch, at="report-1.json")
        quantize(trained("m2"), output, *SMALL, "--overwrite", status=1)
    assert first.items() <= runs.contents(output).items()

    quantize(trained("m2"), output, *SMALL, "--overwrite")
    fresh = runs.contents(quantize(trained("m2"), tmp_path / "fresh", *SMALL).folder)
    assert runs.contents(output) == fresh | {"notes.txt": b"mine"}


def test_second_run_on_one_folder_is_refused(trained, tmp_path):
    with WorkFolder.locked(tmp_path / "out"):
        assert "Another m3q run" in quantize(trained("m2"), tmp_path / "out", status=2).stderr
