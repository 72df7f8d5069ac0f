"""`m3q serve --print`. tests/vllm holds these commands against vLLM's own parser."""

import json
import shlex

import pytest

from m3q.configs.gpus import Gpus
from m3q.configs.serve import Cache
from m3q.loaders.command import serve_command
from tests import runs


def printed(*words):
    return runs.command("serve", "--print", *words).stdout.strip()


def test_m3_gets_its_block_size_and_parsers_on_loopback(made):
    folder = made("m3", "mixed")
    parsers = "--reasoning-parser minimax_m3 --enable-auto-tool-choice --tool-call-parser minimax_m3"
    assert printed(folder, "--gpus", 1) == f"vllm serve {folder} --host 127.0.0.1 --block-size 128 {parsers}"


def test_passed_arguments_replace_ours_in_any_spelling(made):
    passed = ["--host=0.0.0.0", "-tp", "2", "--block_size", "256", "--no-enable-auto-tool-choice"]
    words = shlex.split(printed(made("m3", "mixed"), "--gpus", 4, "--", *passed))
    assert words[3:] == ["--reasoning-parser", "minimax_m3", "--tool-call-parser", "minimax_m3", *passed]


@pytest.mark.parametrize(
    ("made_as", "gpus", "expected"),
    [
        (("m2", None), 2, "--tensor-parallel-size 2 --reasoning"),
        (("m2", None), 6, "--tensor-parallel-size 2 --pipeline-parallel-size 3 --reasoning"),
        (("m2", "by layer", "vllm-native"), 2, "--tensor-parallel-size 2 --enable-expert-parallel"),
        (("m2", "by layer, dense 8", "vllm-native"), 2, "127.0.0.1 --pipeline-parallel-size 2"),
    ],
)
def test_parallel_sizes_never_cut_a_group(made, made_as, gpus, expected):
    assert expected in printed(made(*made_as), "--gpus", gpus)


def test_caches_are_fp8_only_when_memory_is_short_or_when_asked(made):
    folder = made("m3", "mixed")
    size = json.loads((folder / "m3q-manifest.json").read_text())["total_bytes"]

    def command(total, cache=Cache.AUTO):
        words, notes = serve_command(str(folder), Gpus(1, round(total), True), cache, {}, [])
        return " ".join(words + notes)

    assert "--kv-cache-dtype fp8 --attention-config.indexer_kv_dtype fp8" in command(1.1 * size)
    assert "fp8" not in command(2 * size) + command(1.1 * size, Cache.BF16)
    assert "fp8" in command(2 * size, Cache.FP8)
    assert "will not fit" in command(0.9 * size)
    passed = ["-tp", "2", "--attention-config.backend", "TRITON_ATTN"]  # two of the eight, and another field
    assert (
        "--attention-config.indexer_kv_dtype"
        in serve_command(str(folder), Gpus(8, size // 2, True), Cache.AUTO, {}, passed)[0]
    )


def test_rounding_on_load_is_checked_before_vllm_starts(made):
    assert """--additional-config '{"m3q": {"bits": 3.2}}'""" in printed(made("m2", None), "--bits", 3.2)
    assert "--bits is 1" in runs.command("serve", made("m2", None), "--print", "--bits", 1, status=2).stderr
    assert "already" in runs.command("serve", made("m2", "mixed"), "--print", "--bits", 3, status=2).stderr


def test_damaged_checkpoint_is_refused_by_name(made, tmp_path):
    damaged = runs.edited(made("m2", "mixed"), tmp_path / "damaged", lambda found: found.pop("model.norm.weight"))
    assert "lacks model.norm" in runs.command("serve", damaged, "--print", status=2).stderr


def test_it_becomes_vllm_or_says_how_to_install_it(made, monkeypatch):
    calls = []
    monkeypatch.setattr("os.execv", lambda *call: calls.append(call))
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    assert "m3q[vllm]" in runs.command("serve", made("m2", "mixed"), status=2).stderr
    monkeypatch.setattr("shutil.which", lambda *_, **__: "/bin/vllm")
    runs.command("serve", made("m2", "mixed"))
    assert calls == [("/bin/vllm", shlex.split(printed(made("m2", "mixed"))))]
