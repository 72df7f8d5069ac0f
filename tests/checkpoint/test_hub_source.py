"""Sources on a hub, whole or through --max-disk."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from m3q.checkpoint.range_cache import open_within
from m3q.checkpoint.source import Source
from m3q.quantize import engine
from tests import runs, tiny
from tests.hub import REPO

SMALL = ("--samples", 4)
CAP = 2_000_000  # two layers of the tiny M3, and less than the model


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr("m3q.checkpoint.hub._FIRST_WAIT", 1e-5)
    monkeypatch.setattr("m3q.checkpoint.hub._CHUNK_BYTES", 1024)
    monkeypatch.setattr("m3q.checkpoint.source._USUAL_HEADER_BYTES", 1024)


@pytest.fixture(scope="module")
def from_folder(trained, tmp_path_factory):
    return weights(runs.quantize(trained("m3"), tmp_path_factory.mktemp("local") / "out", *SMALL))


def weights(run):
    return {name: content for name, content in runs.contents(run.folder).items() if "safetensors" in name}


def spooled_bytes(tmp_path):
    total = 0
    for path in (tmp_path / "hf/hub").glob("*/.m3q-spool/*/*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def cached_shards(tmp_path):
    return sorted(path.name for path in (tmp_path / "hf/hub").rglob("*.safetensors"))


def test_capped_run_survives_cuts_keeps_the_users_shard_and_gives_the_same_bytes(
    hub, editable, tmp_path, from_folder, monkeypatch
):
    from huggingface_hub import hf_hub_download

    source = editable("m3")
    commit, hub.token = hub.publish(source), "hf_secret"
    assert "is gated" in runs.quantize(REPO, tmp_path / "out", status=2).stderr
    monkeypatch.setenv("HF_TOKEN", hub.token)
    hf_hub_download(REPO, own := "model-00002-of-00002.safetensors", revision=commit)
    hub.sent.clear()
    calls, held = count(), []

    def mishap(name, start):
        held.append(spooled_bytes(tmp_path))
        return name.endswith(".safetensors") and {0: "cut", 3: 429, 5: 503}.get(next(calls) % 7)

    hub.mishap = mishap
    run = runs.quantize(REPO, tmp_path / "out", *SMALL, "--max-disk", "600kB")
    assert weights(run) == from_folder
    assert 300_000 < max(held) <= 600_000 < (source / "model-00001-of-00002.safetensors").stat().st_size
    assert (cached_shards(tmp_path), hub.sent[own], spooled_bytes(tmp_path)) == ([own], 0, 0)
    assert run.manifest["source"]["revision"] == commit
    assert not any(hub.token.encode() in text for text in (run.stderr.encode(), *runs.contents(run.folder).values()))


def test_next_layer_arrives_while_this_one_is_tuned(hub, trained, tmp_path, monkeypatch):
    hub.publish(trained("m3"))
    model = Source.locate(str(trained("m3"))).described()
    last = {(t.shard.name, t.offset) for name, t in model.tensors.items() if ".layers.2." in name}
    asked, tune, seen = threading.Event(), engine.tune_layer, []

    def tune_layer(task, *rest):
        if task.layer.index == 0:
            hub.mishap = lambda name, start: asked.set() if (name, start) in last else None
        if task.layer.index == 1:
            seen.append(asked.wait(20))
        return tune(task, *rest)

    monkeypatch.setattr(engine, "tune_layer", tune_layer)
    runs.quantize(REPO, tmp_path / "out", *SMALL, "--max-disk", f"{CAP}b")
    assert seen == [True]


def test_run_that_lost_the_network_goes_on_at_its_own_revision(hub, trained, tmp_path, from_folder):
    commit = hub.publish(trained("m3"))
    hub.mishap = lambda *_: (tmp_path / "out/.m3q-work/measure/metric-2.safetensors").exists() and 503
    flags = *SMALL, "--max-disk", "1MB"
    message = runs.quantize(REPO, tmp_path / "out", *flags, status=1).stderr
    assert "HTTP 503" in message and "run the same command" in message
    hub.mishap = lambda *_: None
    hub.publish(trained("m2"))
    run = runs.quantize(REPO, tmp_path / "out", *flags)
    assert weights(run) == from_folder and "Measuring, forward" not in run.stderr
    assert run.manifest["source"]["revision"] == commit


def test_two_ranks_fetch_the_experts_once_between_them(hub, trained, tmp_path, made):
    hub.publish(trained("m2"))
    flags = "--effort", "rtn", "--device", "auto", "--devices", "cpu,cpu", "--max-disk", "9MB"
    run = runs.quantize(REPO, tmp_path / "out", *flags, calibrated=False)
    assert weights(run) == weights(runs.Run(0, "", "", made("m2", "mixed")))
    assert hub.shard_bytes_sent < 1.4 * run.manifest["source"]["total_bytes"]
    assert not cached_shards(tmp_path)


@pytest.mark.parametrize("target", ["nvfp4", "mxfp4"])
def test_capped_fp4_conversion_gives_the_same_bytes(hub, trained, tmp_path, target):
    hub.publish(trained("m3"))
    flags = "--calib", runs.windows_file(tmp_path), *SMALL, "--fresh"
    capped = runs.convert(REPO, tmp_path / "capped", target, *flags, "--max-disk", f"{CAP}b")
    assert weights(capped) == weights(runs.convert(trained("m3"), tmp_path / "local", target, *flags))
    assert not cached_shards(tmp_path)


def test_capped_kl_fetches_its_reference_once_and_gives_the_same_score(hub, trained, made, tmp_path):
    hub.publish(trained("m3"))
    flags, held = ("--limit", 2, "--seq-len", 50), []
    hub.mishap = lambda *_: held.append(spooled_bytes(tmp_path))
    capped = "--reference", REPO, "--max-disk", f"{CAP}b"
    found = runs.evaluate(made("m3", "mixed"), tmp_path / "capped", "kl", *flags, *capped)
    assert found["results"] == runs.evaluate(made("m3", "mixed"), tmp_path / "local", "kl", *flags)["results"]
    assert 0 < max(held) <= CAP and not cached_shards(tmp_path) and not spooled_bytes(tmp_path)
    assert hub.shard_bytes_sent < 1.3 * sum(path.stat().st_size for path in trained("m3").glob("*.safetensors"))

    refused = runs.evaluate(made("m3", "mixed"), tmp_path / "both", "kl,needle", *capped, "--context", 300, status=2)
    assert "would download all of" in str(refused) and not cached_shards(tmp_path)


def test_any_reads_from_many_threads_give_the_files_bytes(hub, trained):
    hub.publish(trained("granite"))
    expected, generator = tiny.read(trained("granite")), random.Random(0)
    largest = max(tensor.nbytes for tensor in expected.values())
    for capacity in (largest, 2 * largest + 999):
        with open_within(Source.locate(REPO), capacity) as checkpoint, ThreadPoolExecutor(4) as pool:

            def check(seed, checkpoint=checkpoint):
                name, *others = random.Random(seed).sample(sorted(expected), 5)
                checkpoint.expect(others)
                return torch.equal(checkpoint.read(name, index=1), expected[name][1])

            assert all(pool.map(check, [generator.random() for _ in range(60)]))


def test_whole_download_survives_a_cut_and_then_works_offline(hub, trained, tmp_path, from_folder, monkeypatch):
    hub.publish(trained("m3"))
    report = json.loads(runs.command("inspect", REPO, "--json").stdout)
    assert report["expert_bits"] == 16 and hub.shard_bytes_sent < 50_000

    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert "HF_HUB_OFFLINE" in runs.quantize(REPO, tmp_path / "out", status=2).stderr
    cuts = iter(["cut"])
    hub.mishap = lambda name, _: name.endswith(".safetensors") and next(cuts, None)
    assert weights(runs.quantize(REPO, tmp_path / "out", *SMALL)) == from_folder

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    before = hub.requests
    assert "has no effect" in runs.quantize(REPO, tmp_path / "again", *SMALL, "--max-disk", "1MB").stderr
    assert hub.requests == before and len(cached_shards(tmp_path)) == 2


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("owner/other", (), "a private model needs HF_TOKEN"),
        (f"{REPO}@v9", (), "has no revision v9"),
        (REPO, ("--max-disk", "10kB"), "too little for the largest tensor"),
    ],
)
def test_refusals_come_before_any_weight_is_fetched(hub, trained, tmp_path, name, flags, words):
    hub.publish(trained("m2"))
    assert words in runs.quantize(name, tmp_path / "out", *flags, status=2).stderr
    assert hub.shard_bytes_sent < 50_000


def test_plan_fetches_only_the_config(hub, trained):
    hub.publish(trained("m3"))
    runs.command("plan", REPO, "--bits", 3.2)
    assert [name for name, size in hub.sent.items() if size] == ["config.json"]


def test_what_a_killed_run_left_is_cleared_before_the_disk_is_judged(hub, trained, tmp_path, monkeypatch):
    hub.publish(trained("m2"))
    left = Source.locate(REPO).folder.parents[1] / ".m3q-spool/killed/piece"
    left.parent.mkdir(parents=True)
    left.touch()
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0 if left.exists() else 10**9))
    runs.quantize(REPO, tmp_path / "out", "--effort", "rtn", "--max-disk", "2MB", calibrated=False)


def test_run_without_its_datasets_says_what_to_give_before_any_weights_come(hub, trained, tmp_path):
    hub.publish(trained("m3"))
    run = runs.quantize(REPO, tmp_path / "out", "--effort", "standard", calibrated=False, status=2)
    assert "--calib chats.jsonl" in run.stderr and "--calib builtin" in run.stderr
    assert not cached_shards(tmp_path) and not (tmp_path / "out").exists()
