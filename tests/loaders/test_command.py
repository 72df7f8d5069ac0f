"""`m3q serve --print`. tests/vllm holds these commands against vLLM's own parser."""

import json
import shlex
import shutil
from types import SimpleNamespace

import pytest

from m3q.configs.gpus import GIB
from tests import runs
from tests.formats import toy
from tests.hub import REPO

BUDGET = "--gpus", "1x96GB", "--context", 3072, "--cache", "fp8"
PARSERS = "--reasoning-parser minimax_m3 --enable-auto-tool-choice --tool-call-parser minimax_m3"


def printed(*words):
    return runs.command("serve", "--print", *words).stdout.strip()


def with_gpus(monkeypatch, count, gib, major, minor):
    card = SimpleNamespace(total_memory=int(gib * GIB), major=major, minor=minor, name="Card")
    monkeypatch.setattr("torch.cuda.device_count", lambda: count)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: card)


def with_serving(folder, copy, serving):
    manifest = shutil.copytree(folder, copy) / "m3q-manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"serving": serving}))
    return copy


@pytest.fixture(autouse=True)
def _no_gpus_here(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)


@pytest.fixture(scope="module")
def budgeted(trained, tmp_path_factory):
    output = tmp_path_factory.mktemp("budgeted") / "out"
    return runs.quantize(trained("m3"), output, "--effort", "rtn", *BUDGET, calibrated=False).folder


def test_with_no_budget_vllm_fits_the_context_on_loopback(made):
    folder, fitted = made("m3", "mixed"), "--host 127.0.0.1 --max-model-len auto"
    assert printed(folder) == f"vllm serve {folder} {fitted} --attention-backend TRITON_ATTN --block-size 128 {PARSERS}"
    assert printed(folder, "--gpus", "1xH100") == f"vllm serve {folder} {fitted} --block-size 128 {PARSERS}"


def test_plan_serve_convert_and_the_card_give_the_budgets_command(trained, budgeted, tmp_path):
    flags = (
        "--host 127.0.0.1 --max-model-len 3072 --max-num-seqs 32 --max-num-batched-tokens 2048 "
        "--gpu-memory-utilization 0.978 --kv-cache-dtype fp8 --attention-config.indexer_kv_dtype fp8 "
        f"--attention-backend TRITON_ATTN --block-size 128 {PARSERS} --language-model-only"
    )
    native = runs.convert(budgeted, tmp_path / "native", "vllm-native", "--json")
    assert printed(budgeted) == f"vllm serve {budgeted} {flags}"
    assert printed(native.folder) == json.loads(native.stdout)["next"] == f"vllm serve {native.folder} {flags}"
    assert f"vllm serve . {flags}\n" in (native.folder / "README.md").read_text()
    assert f"-vllm-native {flags}\n" in runs.command("plan", trained("m3"), *BUDGET).stdout


def test_budget_comes_with_a_checkpoint_on_the_hub(budgeted, hub):
    hub.publish(budgeted)
    assert "--max-model-len 3072" in printed(REPO)


def test_other_gpus_keep_the_budgets_load(budgeted, monkeypatch):
    elsewhere = printed(budgeted, "--gpus", "2xH100")
    assert "-parallel-size 2 --max-model-len 3072" in elsewhere and "fp8" in elsewhere and "TRITON" not in elsewhere
    assert printed(budgeted, "--gpus", 2) == printed(budgeted, "--gpus", "2x96GB")
    assert "Use --cache bf16" in runs.command("serve", budgeted, "--print", "--gpus", 3090, status=2).stderr
    assert "fp8" not in printed(budgeted, "--gpus", 3090, "--cache", "bf16")
    with_gpus(monkeypatch, 2, 79.1, 9, 0)
    assert printed(budgeted) == elsewhere


def test_auto_is_stored_as_the_gpus_that_it_found(trained, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        with_gpus(patch, 2, 23.5, 8, 9)
        words = "plan", trained("m3"), "--gpus", "auto", "--cache", "fp8", "-o", tmp_path / "plan.json", "--json"
        flags = json.loads(runs.command(*words).stdout)["serve_flags"]
    later = json.loads(runs.command("plan", trained("m3"), "--plan", tmp_path / "plan.json", "--json").stdout)
    assert later["serve_flags"] == flags and later["gpus"]["compute_capability"] == 8.9


def test_cache_type_is_kept_without_gpus(trained, tmp_path):
    runs.quantize(trained("m2"), tmp_path / "out", "--effort", "rtn", "--cache", "fp8", calibrated=False)
    assert "--max-model-len auto --kv-cache-dtype fp8 --reasoning" in printed(tmp_path / "out")


def test_conversion_that_outgrows_its_budget_gets_a_command_that_fits(trained, tmp_path):
    tight = "--gpus", "1x2.251GiB", "--utilization", 1, "--context", 128
    runs.quantize(trained("m2"), tmp_path / "out", "--effort", "rtn", *tight, calibrated=False)
    assert "127.0.0.1 --max-model-len 128" in printed(tmp_path / "out")
    wide = runs.convert(tmp_path / "out", tmp_path / "wide", "bf16", "--json")
    served = runs.command("serve", wide.folder, "--print")
    assert served.stdout.strip() == json.loads(wide.stdout)["next"] and "outgrown" in served.stderr
    assert "-parallel-size" in served.stdout and "--max-model-len auto" in served.stdout


@pytest.mark.parametrize(
    "serving",
    [
        "--trust-remote-code",
        {"context": "1 --trust-remote-code"},
        {"gpus": "auto"},
        {"gpus": "1xH100\n$(reboot)"},
        {"gpus": "1xA100", "cache": "fp8"},
        {"cache": ["fp8"]},
        {"utilization": 10**400},
        {"concurrency": -1},
        {"plan": "elsewhere.json"},
    ],
)
def test_damaged_budget_is_refused_by_name(budgeted, tmp_path, serving):
    copy = with_serving(budgeted, tmp_path / "copy", serving)
    assert "m3q-manifest.json is damaged" in runs.command("serve", copy, "--print", status=2).stderr


def test_stored_context_is_held_to_the_models(budgeted, tmp_path):
    assert "--max-model-len 4096 " in printed(with_serving(budgeted, tmp_path / "copy", {"context": 10**30}))


def test_fp8_cache_that_a_config_declares_is_not_taken_in_silence(made, tmp_path):
    config = shutil.copytree(made("m2", "mixed"), tmp_path / "copy") / "config.json"
    content = json.loads(config.read_text())
    content["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "dynamic": False}
    config.write_text(json.dumps(content))
    assert "--kv-cache-dtype bfloat16" in printed(config.parent)
    assert "--kv-cache-dtype fp8" in printed(config.parent, "--cache", "fp8")


def test_passed_arguments_replace_ours_in_any_spelling(made):
    passed = ["--host=0.0.0.0", "-tp", "2", "--block_size", "256", "--no-enable-auto-tool-choice"]
    passed += ["--max-model-len", "99", "-ac.backend", "FLASH_ATTN"]
    words = shlex.split(printed(made("m3", "mixed"), "--gpus", 4, "--", *passed))
    assert words[3:] == ["--reasoning-parser", "minimax_m3", "--tool-call-parser", "minimax_m3", *passed]


@pytest.mark.parametrize(
    ("made_as", "gpus", "expected"),
    [
        (("m2", None), 2, "--tensor-parallel-size 2 --max"),
        (("m2", None), 6, "--tensor-parallel-size 2 --pipeline-parallel-size 3 --max"),
        (("m2", "by layer", "vllm-native"), 2, "--tensor-parallel-size 2 --enable-expert-parallel"),
        (("m2", "by layer, dense 8", "vllm-native"), 2, "127.0.0.1 --pipeline-parallel-size 2"),
    ],
)
def test_parallel_sizes_never_cut_a_group(made, made_as, gpus, expected):
    assert expected in printed(made(*made_as), "--gpus", gpus)


def test_short_memory_shortens_the_context_and_never_rounds_the_cache(made, budgeted):
    nearly_full = printed(made("m2", "mixed"), "--gpus", "1x4.2515GiB")
    assert "fp8" not in nearly_full and "--max-model-len auto --max-num-seqs 32" in nearly_full
    assert "will not fit" in runs.command("serve", made("m2", "mixed"), "--print", "--gpus", "1x2GiB").stderr
    smaller = runs.command("serve", budgeted, "--print", "--gpus", "1x4.2515GiB")
    assert "--max-model-len auto" in smaller.stdout and "The budget is for 1 × 3,072 tokens" in smaller.stderr


def test_dotted_option_of_the_users_does_not_drop_our_field(budgeted):
    assert " -ac.indexer_kv_dtype fp8 " in printed(budgeted, "--", "-ac.backend", "TRITON_ATTN")


def test_fp8_cache_in_vllms_own_words_gets_its_back_end(made):
    command = printed(made("m3", "mixed"), "--gpus", "1x4090", "--", "--kv-cache-dtype", "fp8_e4m3")
    assert "TRITON_ATTN" in command and command.count("fp8") == 1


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


def test_plan_for_another_format_is_rounded_on_load(trained, tmp_path, monkeypatch):
    toy.install(monkeypatch)
    plan = tmp_path / "plan.json"
    runs.command("plan", trained("m2"), "--format", toy.TOY.key, "--bits", toy.TOY.bit_widths[0], "-o", plan)
    assert json.dumps({"m3q": {"plan": str(plan)}}) in shlex.split(printed(trained("m2"), "--plan", plan))
