"""`--bits 2.5,3.2,4`."""

import json
import shutil
from pathlib import Path

import pytest

from m3q import api
from m3q.configs.units import parse_bits
from m3q.errors import InputError
from tests import runs
from tests.hub import REPO

SMALL = "--effort", "rtn", "--samples", 2
TWO = *SMALL, "--bits", "2.5,4"


@pytest.mark.parametrize(
    ("text", "bits"), [("3", 3), (" 3.2", 3.2), ("2.5,3.2,4", [2.5, 3.2, 4]), ("2,3,4", [2, 3, 4]), ("4, 3", [4, 3])]
)
def test_one_width_or_a_list(text, bits):
    assert parse_bits(text, "--bits") == bits


@pytest.mark.parametrize(
    ("text", "advice"),
    [("3,2", "3.2 for one size, or 3.0,2.0"), ("2,5", "2.5 for one"), ("2,5,3,2", "a point"), ("3.2,", "such as 3.2")],
)
def test_decimal_comma_is_never_taken_for_a_list(text, advice):
    with pytest.raises(InputError, match=advice):
        parse_bits(text, "--bits")


def test_each_output_is_that_of_its_own_run_and_only_the_first_measures(trained, tmp_path):
    flags = "--effort", "fast", "--samples", 2
    run = runs.quantize(trained("m2"), tmp_path / "all", *flags, "--bits", "2.5,4", "--json")
    assert run.stderr.count("Measuring, backward: 1/") == run.stderr.count("Calibration:") == 1
    low, high = json.loads(run.stdout)["outputs"]
    assert sorted(run.folder.iterdir()) == [Path(low["output"]), Path(high["output"])]
    assert low["output"].endswith("tiny-m2-2.5bit") and low["expert_bits"] <= 2.5 < high["expert_bits"] <= 4
    alone = runs.quantize(trained("m2"), tmp_path / "alone", *flags, "--bits", 4)
    assert runs.contents(Path(high["output"])) == runs.contents(alone.folder)


def test_interrupted_command_goes_on_at_its_revision_and_keeps_what_it_finished(hub, trained, tmp_path, monkeypatch):
    commit, rename = hub.publish(trained("m2")), Path.replace

    def fail_in_the_second(path, target):
        if target.name == "report-1.json" and "model-4bit" in target.parts:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_in_the_second)
        runs.quantize(REPO, tmp_path / "all", *TWO, "--overwrite", status=130)
    hub.publish(trained("m3"))
    run = runs.quantize(REPO, tmp_path / "all", *TWO, "--overwrite")
    assert "model-2.5bit already holds" in run.stderr and "Going on after layer 0" in run.stderr
    assert "Measuring" not in run.stderr and run.stdout.count("Finished") == 2
    assert run.json("model-4bit/m3q-manifest.json")["source"]["revision"] == commit


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bits": [3, 9]}, "--bits is 9"),
        ({"bits": [3, 3.0]}, "twice"),
        ({"bits": []}, "one number or more"),
        ({"bits": [2, 8], "size": "600kB"}, "8"),
    ],
)
def test_any_bad_budget_is_refused_before_the_data_is_read(trained, tmp_path, settings, words):
    with pytest.raises(InputError, match=words) as refusal:
        api.quantize(trained("m2"), output=tmp_path, calib="absent.txt", **settings)
    assert "absent.txt" not in str(refusal.value) and not any(tmp_path.iterdir())


def test_disk_must_hold_all_outputs(trained, made, tmp_path, monkeypatch):
    free = shutil.disk_usage(tmp_path)._replace(free=sum(map(len, runs.contents(made("m2", "mixed")).values())) * 1.5)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free)
    run = runs.quantize(trained("m2"), tmp_path / "all", *SMALL, "--bits", "3.2,3.1", status=2, calibrated=False)
    assert "more on the disk" in run.stderr and "Rounding" not in run.stderr
    runs.quantize(trained("m2"), tmp_path / "one", *SMALL, calibrated=False)


def test_outputs_are_not_put_inside_a_checkpoint(trained, made):
    run = runs.quantize(trained("m2"), made("m2", "mixed"), *TWO, status=2, calibrated=False)
    assert "holds a checkpoint" in run.stderr
