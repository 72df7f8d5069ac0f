"""Paths with spaces, accents, an unexpanded ~ and links into the hub's cache, through every command."""

import hashlib
import json
import shlex

import pytest

from tests import runs
from tests.eval import tasks

HOME = "~/mes modèles [1]"


def in_hub_cache(cache, repo, files, is_shared):
    """Newer caches keep one copy for all repositories, two links away."""
    snapshot, blobs = cache / repo / "snapshots" / ("c" * 40), cache / repo / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for name, content in files.items():
        blob = blobs / hashlib.sha256(content).hexdigest()
        if is_shared:
            (cache / "blobs" / blob.name[:2]).mkdir(parents=True, exist_ok=True)
            blob.symlink_to(f"../../blobs/{blob.name[:2]}/{blob.name}")
        blob.write_bytes(content)
        (snapshot / name).symlink_to(f"../../blobs/{blob.name}")
    return snapshot


@pytest.mark.parametrize("is_shared", [False, True])
def test_every_command_takes_them(trained, tmp_path, monkeypatch, is_shared):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    home, cache = tmp_path / HOME[2:], tmp_path / "hub"
    model = in_hub_cache(cache, "models--a--b", runs.contents(trained("m2")), is_shared)
    rows = runs.contents(tasks.gsm8k_folder(tmp_path / "rows"))
    home.mkdir()
    (home / "données").symlink_to(in_hub_cache(cache, "datasets--a--b", rows, is_shared))
    if is_shared:  # a link to each file
        (home / "modèle").mkdir()
        for file in model.iterdir():
            (home / "modèle" / file.name).symlink_to(file)
    else:
        (home / "modèle").symlink_to(model)
    source, data, plan, packed, native = (f"{HOME}/{n}" for n in ("modèle", "données", "é.json", "serré", "prêt à"))

    def run(*words):
        return json.loads(runs.command(*words, "--json").stdout)

    forecast = run("plan", source, "--gpus", "2×96gb", "--context", "4k", "--bits", 3.2, "-o", plan)
    small = "--samples", 2, "--seq-len", 32, "--effort", "rtn", "--device", "cpu"
    result = run("quantize", source, "--plan", plan, "--calib", f"{data}/gsm8k-train.jsonl", "-o", packed, *small)
    assert result["total_bytes"] == forecast["total_bytes"] + 2 * 8  # the scales of each layer's KV cache
    assert run("plan", source, "--size", "170 GiB", "--measurement", packed)["curve"]
    run("convert", packed, "--target", "vllm-native", "-o", native)
    assert run("inspect", native)["expert_bits"] == result["expert_bits"]
    assert run("verify", native, "--source", source)["ok"]
    assert shlex.split(runs.command("serve", native, "--print").stdout)[2] == str(home / "prêt à")
    assert json.dumps(str(home / "é.json")) in " ".join(run("serve", source, "--print", "--plan", plan)["command"])
    flags = "--tasks", "kl,gsm8k", "--limit", 1, "--seq-len", 16, "--max-tokens", 1, "--num-fewshot", 0
    report = run("eval", native, "--reference", source, "--text", data, "--data", data, "-o", f"{HOME}/résumé", *flags)
    assert report["results"].keys() == {"kl", "gsm8k"}
    assert {path.name for path in home.iterdir()} == {"modèle", "données", "é.json", "serré", "prêt à", "résumé"}
    assert not (tmp_path / "~").exists()
