"""Small cards, second budgets and rehearsals."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from m3q.quantize import engine
from m3q.quantize.experts import ExpertTuner
from m3q.quantize.needs import Needs
from tests import runs, tiny
from tests.hub import REPO

STANDARD = ("--samples", 4, "--effort", "standard")


@pytest.fixture
def group_sizes(monkeypatch):
    """It runs out of memory with more than `most` experts, at the end of their work, when the most is changed."""
    seen, descend = SimpleNamespace(sizes=[], most=8), ExpertTuner._descend

    def spy(tuner, jobs, *rest):
        seen.sizes.append(len(jobs))
        tuned = descend(tuner, jobs, *rest)
        if len(jobs) > seen.most:
            raise torch.OutOfMemoryError
        return tuned

    monkeypatch.setattr(ExpertTuner, "_descend", spy)
    return seen


def test_running_out_of_memory_halves_the_group_and_changes_nothing(trained, tmp_path, group_sizes):
    group_sizes.most = 3
    halved = runs.quantize(trained("m2"), tmp_path / "halved", *STANDARD)
    assert group_sizes.sizes == [8, 4, *[2] * 8] and "Going on with 2" in halved.stderr
    group_sizes.most = 8
    assert runs.contents(halved.folder) == runs.contents(runs.quantize(trained("m2"), tmp_path / "o", *STANDARD).folder)
    group_sizes.most = 0
    assert "Out of memory" in runs.quantize(trained("m2"), tmp_path / "none", *STANDARD, status=1).stderr


def test_max_memory_sets_the_group_or_refuses(trained, tmp_path, group_sizes, monkeypatch):
    monkeypatch.setattr(Needs, "working", lambda _, group: group * 10**8)
    runs.quantize(trained("m2"), tmp_path / "out", "--samples", 4, "--max-memory", "350MB")
    assert group_sizes.sizes == [3, 3, 2] * 2
    assert "Raise --max-memory" in runs.quantize(trained("m2"), tmp_path / "o", "--max-memory", "90MB", status=2).stderr


def test_second_budget_reuses_the_measurement_and_other_data_does_not(trained, editable, tmp_path):
    def quantize(name, *flags, **options):
        return runs.quantize(trained("m3"), tmp_path / name, "--samples", 4, *flags, **options)

    assert "Measuring" in quantize("first", cache=True).stderr
    shutil.rmtree(tmp_path / "first")
    second = quantize("second", "--bits", 2.5, cache=True)
    assert "Measuring" not in second.stderr
    assert runs.contents(second.folder) == runs.contents(quantize("fresh", "--bits", 2.5).folder)
    for flags in (("--samples", 5), ("--seed", 1), ("--group-size", 64)):
        assert "Measuring" in quantize(flags[0], *flags, cache=True).stderr
    changed = editable("m3", lambda tensors: tensors["language_model.lm_head.weight"].mul_(2))
    assert "Measuring" in runs.quantize(changed, tmp_path / "changed", "--samples", 4, cache=True).stderr


def test_cache_that_cannot_be_written_costs_nothing(trained, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("M3Q_CACHE", str(tmp_path / "file"))
    runs.quantize(trained("m2"), tmp_path / "out", "--samples", 4, cache=True)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("deep") / "source", tiny.m3_config(layers=8), steps=0)


def test_rehearsal_tries_the_first_layers_forecasts_the_rest_and_keeps_nothing(deep, hub, tmp_path, monkeypatch):
    hub.publish(deep)
    clock, tuned, tune = SimpleNamespace(now=0.0), [], engine.tune_layer

    def tune_for_a_minute(task, *rest):
        tuned.append(task.layer.index)
        clock.now += 60
        return tune(task, *rest)

    def monotonic():
        clock.now += 1e-6
        return clock.now

    monkeypatch.setattr(engine, "tune_layer", tune_for_a_minute)
    monkeypatch.setattr("m3q.rehearse.time", SimpleNamespace(monotonic=monotonic))
    pins = {"format": "m3q-plan", "version": 1, "pins": [{"layers": "1,7", "experts": 0, "bits": 8}]}
    (tmp_path / "plan.json").write_text(json.dumps(pins))
    flags = "--samples", 4, "--plan", tmp_path / "plan.json"
    run = runs.quantize(REPO, tmp_path / "out", *flags, "--rehearse", "--json")
    forecast = json.loads(run.stdout)
    assert tuned == [0, 1, 2] and "Comparing: 4/4" in run.stderr and not run.folder.exists()
    assert hub.shard_bytes_sent < 0.5 * sum(path.stat().st_size for path in deep.glob("*.safetensors"))
    assert forecast["estimated_seconds"] == pytest.approx(8 * 60, abs=1)
    whole = runs.quantize(deep, tmp_path / "out", *flags)
    assert forecast["total_bytes"] == pytest.approx(whole.manifest["total_bytes"], rel=0.001)


@pytest.mark.parametrize("family", ["m2", "granite"])
def test_rehearsal_keeps_an_unfinished_run_and_shows_a_fault_of_the_whole_model(
    editable, tmp_path, monkeypatch, family
):
    source = editable(family)
    with monkeypatch.context() as patch:
        runs.FailingRenames(patch, at="report-1.json")
        runs.quantize(source, tmp_path / "out", "--samples", 4, status=1)
    before = runs.contents(tmp_path / "out")
    assert "The full run" in runs.quantize(source, tmp_path / "out", "--samples", 4, "--rehearse").stdout
    assert runs.contents(tmp_path / "out") == before
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "1.0 kB is free" in runs.quantize(source, tmp_path / "other", "--rehearse", status=2).stderr


@pytest.mark.parametrize("dense_bits", ["auto", 8])
def test_rehearsal_says_if_its_sizes_are_assumed(trained, tmp_path, dense_bits):
    flags = "--effort", "rtn", "--dense-bits", dense_bits, "--rehearse"
    said = runs.quantize(trained("m2"), tmp_path / "out", *flags, calibrated=False).stdout
    assert ("assume typical dense widths" in said) == (dense_bits == "auto")


def test_rehearsal_finds_a_missing_chat_template_before_any_layer(editable, tmp_path):
    (editable("m2") / "chat_template.jinja").unlink()
    said = runs.quantize(tmp_path / "source", tmp_path / "out", "--rehearse", status=2).stderr
    assert "no chat template" in said and "Reading" not in said
