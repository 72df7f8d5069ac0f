"""The cache notices changed inputs, mends itself, and takes over the first release's results."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest

from m3q.checkpoint.source import Source
from m3q.eval.cache import _folder
from m3q.eval.models import EvalModel
from tests import runs
from tests.eval import tasks
from tests.stored.make import EVALUATE


@pytest.fixture
def _in_the_first_release(tmp_path, monkeypatch):
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored/0.1.0.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("M3Q_CACHE", "cache")
    monkeypatch.setattr("m3q.eval.report.page.error_by_layer", lambda _: b"")


def evaluated(*flags):
    run = runs.command(*EVALUATE, "--json", *flags)
    return json.loads(run.stdout)["results"], run.stderr


def flip_a_bit(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


@pytest.mark.usefixtures("_in_the_first_release")
def test_first_releases_results_go_only_to_the_files_that_first_claim_them():
    only_kl = "eval", "native", "--tasks", "kl", "--text", "text.txt", "--limit", 1, "--seq-len", 32, "--device", "cpu"
    assert "Candidate: cached" in runs.command(*only_kl).stderr
    shard, before = Path("native/model-00001-of-00003.safetensors"), Source.locate("native").fingerprint()
    flip_a_bit(shard, shard.stat().st_size // 2 & ~1)
    assert Source.locate("native").fingerprint() == before
    _, said = evaluated()
    assert "Reference: cached" in said and "Candidate: cached" not in said and said.count("answers are cached") == 1


@pytest.mark.usefixtures("_in_the_first_release")
def test_first_releases_results_for_fp4_are_not_adopted():
    model, key = EvalModel.of(Source.locate("nvfp4")), {"backend": "torch", "device": "cpu"}
    (earlier,) = Path("cache").glob("eval/595b*")
    earlier = earlier.rename(_folder(model=model.fingerprint, **key))
    said = runs.command("eval", "nvfp4", *EVALUATE[2:]).stderr
    assert said.count("answers are cached") == 1 and earlier.exists()


@pytest.mark.usefixtures("_in_the_first_release")
def test_any_damaged_file_is_made_again():
    shutil.rmtree("cache")
    expected, _ = evaluated()
    for path in sorted(path for path in Path("cache/eval").rglob("*") if path.is_file() and path.stat().st_size):
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2])
        assert evaluated()[0] == expected, path
        assert path.read_bytes().endswith(whole), path
    for path in Path("cache/eval").glob("*/answers.jsonl"):
        path.write_text(path.read_text().replace("true]", "false]"))
    assert evaluated()[0] == expected


def test_edited_task_file_and_rows_are_noticed(trained, tmp_path):
    def question():
        runs.evaluate(trained("m2"), tmp_path / "out", task, "--reference", "none")
        return tasks.sample_log(tmp_path / "out", "edited")[0]["arguments"]["gen_args_0"]["arg_0"]

    task, rows = tasks.own_task(tmp_path, "edited", 1), tmp_path / "edited.jsonl"
    first, stamp = question(), rows.stat()
    rows.write_text(rows.read_text().replace(json.dumps(first), json.dumps(first[::-1])))
    os.utime(rows, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    task.write_text(task.read_text().replace('"doc_to_text": "text"', '"doc_to_text": "Say {{text}}!"'))
    assert question() == f"Say {first[::-1]}!"
