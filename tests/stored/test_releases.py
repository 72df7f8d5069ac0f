"""What each release stored opens whole in this one. Never make an archive again: migrate what it holds."""

import json
import os
import zipfile
from pathlib import Path

import pytest
import torch

from tests import runs, tiny
from tests.stored.make import EVALUATE, QUANTIZE, STOPPED_AT, decoded_rows


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.zip")), ids=lambda path: path.stem, autouse=True)
def release(request, tmp_path, monkeypatch):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("M3Q_CACHE", "cache")
    return request.param.stem


def read(path):
    return json.loads(Path(path).read_text())


def answer(*words, status=0):
    return json.loads(runs.command(*words, "--json", status=status).stdout)


def test_checkpoints_verify_and_convert_and_are_known_as_finished():
    for folder in ("quantized", "native", "nvfp4"):
        runs.verify(folder, "--source", "source")
        assert answer("inspect", folder)["total_bytes"] == read(f"{folder}/m3q-manifest.json")["total_bytes"]
    again = runs.convert("quantized", Path("again")).folder
    torch.testing.assert_close(tiny.read(again), tiny.read(Path("native")), rtol=0, atol=0)
    assert "already holds" in runs.command(*QUANTIZE, "-o", "quantized").stderr


def test_trellis_decodes_to_the_same_weights(release):
    if release == "0.1.0":
        pytest.skip("it had no trellis")
    runs.verify("trellis")
    torch.testing.assert_close(decoded_rows(Path("trellis")), tiny.load_file("trellis-rows.safetensors"))


def test_plans_and_the_measurement_give_the_same_widths():
    answer("plan", "quantized", "--bits", 3.2, "--group-size", 32, "-o", "solved.json")
    answer("plan", "source", "--plan", "quantized/m3q-plan.json", "-o", "followed.json")
    assert read("solved.json")["layers"] == read("followed.json")["layers"] == read("quantized/m3q-plan.json")["layers"]
    pinned = answer("plan", "source", "--plan", "plan.json", "--measurement", "quantized", "-o", "pinned.json")
    assert pinned["bits"] == 3.5 and read("pinned.json")["layers"]["1"]["down"][0] == 8


@pytest.mark.parametrize("folder", STOPPED_AT)
def test_unfinished_run_goes_on(folder):
    written = runs.contents(Path(folder, ".m3q-work/staged"))
    said = runs.command(*QUANTIZE, "-o", folder).stderr
    assert "Measuring, forward" not in said and ("Going on after layer 0" in said) == (folder == "half-tuned")
    first_layer = "model-00002-of-00003.safetensors"
    assert folder != "half-tuned" or Path(folder, first_layer).read_bytes() == written[first_layer]
    assert read(f"{folder}/m3q-plan.json")["layers"] == read("quantized/m3q-plan.json")["layers"]
    runs.verify(folder, "--source", "source")


def test_run_of_0_1_0_keeps_its_windows_unless_its_data_was_rewritten(release):
    if release != "0.1.0":
        pytest.skip("later releases draw the windows that this one does")
    record = Path("half-tuned/.m3q-work/calibration.json")
    record.write_text(record.read_text().replace('"source"', json.dumps(str(Path("source").absolute()))))
    (data := Path("windows.jsonl")).write_text("".join(json.dumps({"input_ids": [n] * 48}) + "\n" for n in range(5, 9)))
    os.utime(record, (1, 1))
    assert "calibration was" in runs.command(*QUANTIZE, "-o", "half-tuned", status=2).stderr
    os.utime(data, (0, 0))  # it now stands for an old file that this release reads otherwise
    assert "Going on after layer 0" in runs.command(*QUANTIZE, "-o", "half-tuned").stderr


def test_damaged_plan_of_an_unfinished_run_is_solved_again():
    (path,) = Path("half-tuned/.m3q-work").rglob("m3q-plan.json")
    path.write_text(path.read_text()[:99])
    runs.command(*QUANTIZE, "-o", "half-tuned")
    assert read("half-tuned/m3q-plan.json")["layers"] == read("quantized/m3q-plan.json")["layers"]


def test_finished_conversion_gets_todays_serve_command():
    assert "--max-model-len" in answer("convert", "quantized", "--target", "vllm-native", "-o", "native")["next"]


def test_report_keeps_its_fields_and_its_cache_is_used():
    before, run = read("report/m3q-report.json"), runs.command(*EVALUATE)
    after = read("report/m3q-report.json")
    assert "Candidate: cached" in run.stderr and "Answering" not in run.stderr
    assert before.keys() <= after.keys()
    assert all(result.items() <= after["results"][task].items() for task, result in before["results"].items())
    # Another CPU rounds F32 log-probabilities otherwise.
    assert answer(*EVALUATE, "--fresh")["results"]["kl"]["mean"] == pytest.approx(
        before["results"]["kl"]["mean"], rel=0.01, abs=2e-7
    )


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("quantized/m3q-manifest.json", ("convert", "quantized", "--target", "bf16")),
        ("quantized/m3q-measurement.json", ("plan", "quantized", "--bits", 3, "--group-size", 32)),
        ("plan.json", ("plan", "source", "--plan", "plan.json")),
        ("half-tuned/.m3q-work/*.json", (*QUANTIZE, "-o", "half-tuned", "--overwrite")),
        ("report/m3q-report.json", EVALUATE),
        ("cache/eval/*/about.json", EVALUATE),
    ],
)
def test_newer_version_is_refused_and_left_alone(pattern, words):
    for path in Path().glob(pattern):
        path.write_text(json.dumps(read(path) | {"version": 99}))
    before = runs.contents(Path())
    assert "version 99" in (error := answer(*words, status=2)["error"]) and "Upgrade m3q" in error
    assert runs.contents(Path()) == before
