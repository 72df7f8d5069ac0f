"""Kills, full disks and second runs: nothing finished is lost, and nothing unfinished looks finished."""

import shutil
import signal
import subprocess
import sys

import pytest
import torch

from m3q.checkpoint.checksums import InputFiles
from m3q.checkpoint.work import Identity, WorkFolder
from m3q.quantize import engine
from m3q.quantize.allocate import solve
from m3q.quantize.job import Job
from tests import runs
from tests.runs import FailingRenames, quantize

SMALL = ("--samples", 4)
STANDARD = (*SMALL, "--effort", "standard")  # which carries the source's activations too
KILLED_AFTER_LAYER_0 = """
import os, signal
from m3q.checkpoint.store import Store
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
    indices, tune = [], engine.tune_layer

    def spy(task, *rest):
        indices.append(task.layer.index)
        return tune(task, *rest)

    monkeypatch.setattr(engine, "tune_layer", spy)
    return indices


def at_standard_effort(source, output, *flags, **options):
    return quantize(source, output, *STANDARD, *flags, **options)


def stop_at(name, monkeypatch, *arguments, **options):
    with monkeypatch.context() as patch:
        FailingRenames(patch, at=name)
        quantize(*arguments, status=1, **options)


def test_killed_run_goes_on_to_the_same_bytes_and_never_mixes_settings(trained, tmp_path, tuned_layers):
    source, output, quantize = trained("m3"), tmp_path / "out", at_standard_effort
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_LAYER_0, *runs.arguments(source, output, *STANDARD)])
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
    stop_at("m3q-manifest.json", monkeypatch, trained("m2"), tmp_path / "out", *SMALL)
    quantize(trained("m2"), tmp_path / "out", *SMALL)
    assert tuned_layers == [0, 1]


def test_resume_depends_neither_on_the_hub_nor_on_the_solver(trained, tmp_path, monkeypatch, tuned_layers):
    command = trained("m2"), tmp_path / "out", *SMALL, "--seq-len", 32, "--overwrite"
    stop_at("report-1.json", monkeypatch, *command, calibrated=False)
    plan = (tmp_path / "out/.m3q-work/staged/m3q-plan.json").read_text()
    monkeypatch.setattr("m3q.quantize.job.load_calibration", lambda *_, **__: pytest.fail("fetched again"))
    monkeypatch.setattr("m3q.quantize.budget.solve", lambda costs, _, *rest: solve(costs, 8, *rest))
    quantize(*command, calibrated=False)
    assert tuned_layers == [0, 1, 1]
    assert (tmp_path / "out/m3q-plan.json").read_text() == plan


def test_overwrite_that_stops_among_the_last_renames_is_not_made_again(trained, tmp_path, monkeypatch, tuned_layers):
    stop_at("publishing.json", monkeypatch, trained("m2"), tmp_path / "out", *SMALL)
    stop_at("model-00002-of-00003.safetensors", monkeypatch, trained("m2"), tmp_path / "out", *SMALL, "--overwrite")
    quantize(trained("m2"), tmp_path / "out", *SMALL, "--overwrite")
    assert tuned_layers == [0, 1]
    assert (tmp_path / "out/config.json").exists()


def test_gpu_run_is_not_restarted_on_the_cpu_when_the_gpu_is_missing(trained, tmp_path, monkeypatch):
    with WorkFolder.locked(tmp_path / "out") as work:
        work.begin(Identity({"device": "cuda"}, InputFiles({})))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    run = quantize(trained("m2"), tmp_path / "out", "--device", "auto", "--overwrite", status=2)
    assert "none is visible" in run.stderr
    assert work.earlier_settings() == {"device": "cuda"}


def test_ctrl_c_says_how_to_go_on(trained, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(engine, "tune_layer", interrupt)
    assert "run the same command" in quantize(trained("m2"), tmp_path / "out", *SMALL, status=130).stderr


def test_finished_result_is_kept_until_its_replacement_is_complete(trained, tmp_path, monkeypatch, tuned_layers):
    output = quantize(trained("m3"), tmp_path / "out", *SMALL).folder
    (output / "notes.txt").write_text("mine")
    first = runs.contents(output)
    assert "already holds" in quantize(trained("m3"), output, *SMALL).stderr
    assert "--overwrite" in quantize(trained("m2"), output, *SMALL, status=2).stderr
    assert runs.contents(output) == first
    assert tuned_layers == [0, 1, 2]

    stop_at("report-1.json", monkeypatch, trained("m2"), output, *SMALL, "--overwrite")
    assert first.items() <= runs.contents(output).items()

    quantize(trained("m2"), output, *SMALL, "--overwrite")
    fresh = runs.contents(quantize(trained("m2"), tmp_path / "fresh", *SMALL).folder)
    assert runs.contents(output) == fresh | {"notes.txt": b"mine"}


def test_second_run_on_one_folder_is_refused(trained, tmp_path):
    with WorkFolder.locked(tmp_path / "out"):
        assert "Another m3q run" in quantize(trained("m2"), tmp_path / "out", status=2).stderr


def test_result_that_was_cut_since_is_not_called_finished(trained, tmp_path):
    command = trained("m2"), tmp_path / "out", "--effort", "rtn"
    with next(quantize(*command, calibrated=False).folder.glob("*.safetensors")).open("r+b") as shard:
        shard.truncate(100)
    assert "make it again with --overwrite" in quantize(*command, calibrated=False, status=2).stderr


def test_run_goes_on_between_cpus_with_and_without_bf16_and_loses_no_more(trained, tmp_path, monkeypatch):
    source, output = trained("m2"), tmp_path / "out"
    expected = at_standard_effort(source, tmp_path / "unbroken").manifest["layers"]["1"]["output_error"]
    for stop, dtype in (("input-1.safetensors", torch.float32), ("metric-0.safetensors", torch.bfloat16)):
        monkeypatch.setattr(Job, "dtype", dtype)
        stop_at(stop, monkeypatch, source, output, *STANDARD)
    monkeypatch.setattr(Job, "dtype", torch.float32)
    stop_at("report-1.json", monkeypatch, source, output, *STANDARD)
    monkeypatch.setattr(Job, "dtype", torch.bfloat16)
    run = at_standard_effort(source, output)
    assert "Going on after layer 0" in run.stderr
    assert sum(run.manifest["layers"]["1"]["output_error"]) < 1.5 * sum(expected)
