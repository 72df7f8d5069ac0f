"""A changed byte is seen, in a source, an output, a work folder or a cache, and what it touched is made again."""

import os
import shutil
from contextlib import nullcontext

import pytest
from xxhash import xxh3_128

from m3q.checkpoint import checksums
from m3q.quantize import engine
from tests import runs
from tests.hub import REPO
from tests.runs import FailingRenames, convert, quantize, verify

SMALL = ("--samples", 2, "--seq-len", 16)
RTN = ("--effort", "rtn")
SHARD = "model-00002-of-00002.safetensors"


def flip(path):
    """Near the end, which no sample of a tensor's start would see. The size and the time stay."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[-4] ^= 1
    with path.open("r+b") as file:  # in place, since another thread may be reading it
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def stop_at(name, monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        FailingRenames(patch, at=name)
        return quantize(*arguments, *SMALL, status=1).folder


@pytest.fixture(params=[checksums.LARGE_FILE_BYTES, 50_000], ids=["small shards", "large shards"])
def source(request, editable, monkeypatch):
    monkeypatch.setattr(checksums, "LARGE_FILE_BYTES", request.param)
    return editable("m2")


def test_manifest_has_the_checksum_of_every_file(made):
    for folder in (made("m3", "mixed"), made("m3", "mixed", "vllm-native"), made("m3", "mixed", "nvfp4", *RTN)):
        files = runs.contents(folder)
        del files["m3q-manifest.json"]
        written = runs.Run(0, "", "", folder).manifest["checksums"]
        assert written == {name: xxh3_128(content).hexdigest() for name, content in files.items()}


def test_changed_output_fails_verify_is_not_finished_and_is_not_converted(trained, tmp_path):
    command = trained("m2"), tmp_path / "out", *RTN
    output = quantize(*command, calibrated=False).folder
    expected = runs.contents(output)
    flip(shard := output / "model-00002-of-00003.safetensors")
    assert f"{shard.name} is not what m3q wrote" in verify(output, status=1)["problems"][-1]
    verify(output, "--headers-only")
    assert shard.name in quantize(*command, calibrated=False, status=2).stderr
    assert shard.name in convert(output, tmp_path / "native", status=2).stderr
    assert runs.contents(quantize(*command, "--overwrite", calibrated=False).folder) == expected

    config = output / "config.json"
    config.write_text(config.read_text().replace('"rms_norm_eps": 1', '"rms_norm_eps": 2'))
    assert "config.json is not what m3q wrote" in convert(output, tmp_path / "other", status=2).stderr


def test_damaged_output_on_the_hub_is_not_converted(hub, made, tmp_path):
    flip((copy := shutil.copytree(made("m2", "mixed"), tmp_path / "copy")) / "model-00002-of-00003.safetensors")
    hub.publish(copy)
    assert "is not what m3q wrote" in convert(REPO, tmp_path / "out", status=2).stderr


def test_tokenizer_that_a_conversion_found_broken_may_be_restored(editable, tmp_path):
    sound = (path := editable("m2") / "tokenizer.json").read_bytes()
    path.write_text("{}")
    output = convert(path.parent, tmp_path / "out").folder
    (output / path.name).write_bytes(sound)
    assert "was edited" in verify(output)["warnings"][-1]


def test_missing_template_does_not_excuse_a_changed_tokenizer(editable, tmp_path):
    (source := editable("m2")).joinpath("chat_template.jinja").unlink()
    output = convert(source, tmp_path / "out").folder
    (path := output / "tokenizer.json").write_text(path.read_text() + "\n")
    assert any("tokenizer.json is not what m3q wrote" in each for each in verify(output, status=1)["problems"])


def test_run_goes_on_after_its_shards_were_touched(source, tmp_path, monkeypatch):
    def hash_late(files):  # as with real shards, no checksum is known when the run begins
        monkeypatch.setattr(engine, "round_layer", lambda *given: files.checksums() and round_layer(*given))
        return nullcontext()

    round_layer, command = engine.round_layer, (source, tmp_path / "out", *RTN)
    with monkeypatch.context() as patch:
        patch.setattr(checksums.InputFiles, "hashing_in_background", hash_late)
        FailingRenames(patch, at="report-1.json")
        quantize(*command, calibrated=False, status=1)
    monkeypatch.setattr(engine, "round_layer", round_layer)
    os.utime(source / SHARD)
    assert "Going on after layer 0" in quantize(*command, calibrated=False).stderr


def test_discarded_run_does_not_lend_its_windows_to_another_tokenizer(editable, tmp_path, monkeypatch):
    command = editable("m2"), tmp_path / "out", "--calib", "builtin", *SMALL
    with monkeypatch.context() as patch:
        FailingRenames(patch, at="report-0.json")
        quantize(*command, calibrated=False, status=1)
    (path := command[0] / "tokenizer.json").write_text(path.read_text() + "\n")
    assert "that this run started with" not in quantize(*command, "--overwrite", calibrated=False).stderr


@pytest.mark.parametrize("name", [SHARD, "LICENSE"])
def test_result_of_a_source_that_has_changed_is_not_finished(source, tmp_path, name):
    (source / "LICENSE").write_text("terms")
    command = source, tmp_path / "out", *RTN
    output = quantize(*command, calibrated=False).folder
    os.utime(source / name)
    assert "already holds" in quantize(*command, calibrated=False).stderr
    flip(source / name)
    assert "changed since" in quantize(*command, calibrated=False, status=2).stderr
    said = convert(output, tmp_path / "fp4", "mxfp4", *RTN).stderr
    assert ("It has changed since" in said) == (name == SHARD)


def test_mended_template_is_noticed_by_a_target_that_reads_the_original(made, tmp_path):
    given = shutil.copytree(made("m2", "mixed"), tmp_path / "given")
    command = given, tmp_path / "out", "mxfp4", *RTN
    convert(*command)
    (given / "chat_template.jinja").write_text("{{ messages }}")
    assert "changed since" in convert(*command, status=2).stderr
    assert (convert(*command, "--overwrite").folder / "chat_template.jinja").read_text() == "{{ messages }}"


def test_measurement_of_a_source_that_has_changed_is_not_reused(source, tmp_path):
    quantize(source, tmp_path / "first", *SMALL, *RTN, cache=True)
    assert "Reusing" in quantize(source, tmp_path / "second", *SMALL, *RTN, cache=True).stderr
    flip(source / SHARD)
    assert "Reusing" not in quantize(source, tmp_path / "third", *SMALL, *RTN, cache=True).stderr


def test_resume_refuses_a_changed_shard_and_follows_the_side_files(source, tmp_path, monkeypatch):
    (source / "LICENSE").write_text("terms")
    output = stop_at("report-1.json", monkeypatch, source, tmp_path / "out")
    flip(source / SHARD)
    assert f"{SHARD} has changed" in quantize(source, output, *SMALL, status=2).stderr

    flip(source / SHARD)
    (source / "LICENSE").unlink()
    (source / "NOTICE").write_text("new")
    assert "Going on after layer 0" in quantize(source, output, *SMALL).stderr
    assert runs.contents(output) == runs.contents(quantize(source, tmp_path / "unbroken", *SMALL).folder)


def test_shard_changed_during_a_run_spoils_no_finished_work(source, tmp_path, monkeypatch):
    tune = engine.tune_layer

    def change_at_layer_1(task, *rest):
        if task.layer.index == 1:
            flip(source / SHARD)
        return tune(task, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(engine, "tune_layer", change_at_layer_1)
        assert "during the run" in quantize(source, tmp_path / "out", *SMALL, status=2).stderr
    flip(source / SHARD)
    results = [runs.contents(quantize(source, tmp_path / name, *SMALL).folder) for name in ("out", "unbroken")]
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("step", "files", "damage"),
    [
        ("metric-0.safetensors", "measure/**/*.*", halve),
        ("report-1.json", "**/*.*", halve),
        ("report-1.json", "**/*1*.safetensors", flip),
        ("model-00003-of-00003.safetensors", "**/[pt]*.json", halve),  # among the last renames
    ],
)
def test_any_damaged_work_file_is_made_again(trained, tmp_path, monkeypatch, step, files, damage):
    source, is_late = trained("m2"), step.startswith("model")
    expected = runs.contents(quantize(source, tmp_path / "unbroken", *SMALL).folder)
    stopped = stop_at("publishing.json" if is_late else step, monkeypatch, source, tmp_path / "stopped")
    if is_late:
        stop_at(step, monkeypatch, source, stopped)
    names = [path.relative_to(stopped) for path in (stopped / ".m3q-work").glob(files) if path.is_file()]
    assert len(names) > 2
    for number, name in enumerate(names):
        damage((output := shutil.copytree(stopped, tmp_path / f"out-{number}")) / name)
        assert runs.contents(quantize(source, output, *SMALL).folder) == expected, name


def test_damaged_cached_measurement_is_made_again(trained, tmp_path):
    command = *SMALL, *RTN
    expected = runs.contents(quantize(trained("m2"), tmp_path / "first", *command, cache=True).folder)
    for number, pattern in enumerate(["costs-0.json", "metric-1.safetensors"]):
        halve(next(runs.Path(os.environ["M3Q_CACHE"]).rglob(pattern)))
        assert runs.contents(quantize(trained("m2"), tmp_path / f"{number}", *command, cache=True).folder) == expected
    assert "Reusing" in quantize(trained("m2"), tmp_path / "last", *command, cache=True).stderr
