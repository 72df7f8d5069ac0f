"""The manual's commands and examples run, on tiny models that stand where the real ones are named."""

import json
import re
import shlex

import pytest
import torch

from tests import manual, runs
from tests.eval import tasks

PLACES = {"SRC": "m3", "MiniMaxAI/MiniMax-M3": "m3", "MiniMaxAI/MiniMax-M2.7": "m2"}
PUBLISHED = "aquaman164/MiniMax-M3-AutoRound-3.2bit-longctx"
# What needs a GPU, a server or a download has a stand-in. Other tests run the real thing.
STAND_INS = {"0,1": "cpu", "kl,mmlu": "kl", "owner/name:config:split": "chats.jsonl", "FILE": "chats.jsonl"}
STAND_INS |= {"IQ3_S-XXS.gguf": "CKPT", "owner/name-GGUF:Q4_K_M": "A", "EXL3_FOLDER": "B"}
ONLY_PARSED = {"--url", "--nnodes"}
SMALL = {
    "quantize": ("--samples", 2, "--seq-len", 32, "--overwrite"),
    "convert": ("--samples", 2, "--seq-len", 32, "--overwrite"),
    "eval": ("--limit", 1, "--data", "data", "--max-tokens", 2),
    "serve": ("--print",),
}


@pytest.fixture
def users_folder(editable, made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for place, family in PLACES.items():
        path = editable(family, name=place) / "config.json"
        path.write_text(
            path.read_text().replace('"max_position_embeddings": 4096', '"max_position_embeddings": 196608')
        )
    for place in ("inputs/CKPT", PUBLISHED):
        runs.quantize(
            tmp_path / "SRC",
            tmp_path / place,
            "--effort",
            "rtn",
            "--calib",
            runs.windows_file(tmp_path),
            calibrated=False,
        )
    for name in ("CKPT", "A", "B", "C"):
        (tmp_path / name).symlink_to(tmp_path / "inputs/CKPT")
    tasks.gsm8k_folder(tmp_path / "data", 8)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text(runs.tiny.TRAINING_TEXT)
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Hello. " * 40}]}))
    (tmp_path / "m3q-plan.json").write_text('{"bits": 3}')
    (tmp_path / "ADAPTER").mkdir()
    (tmp_path / "ADAPTER/adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 1}')
    factors = {"lm_head.lora_A.weight": torch.zeros(1, 128), "lm_head.lora_B.weight": torch.zeros(288, 1)}
    runs.tiny.save_file(factors, tmp_path / "ADAPTER/adapter_model.safetensors")
    return tmp_path


@pytest.mark.parametrize("page", [page for page in manual.PAGES if manual.commands(page)], ids=lambda page: page.name)
def test_commands_run_in_the_order_shown(users_folder, page):
    for words in manual.commands(page):
        if words[0] == "vllm":  # tests/vllm gives these to vLLM's parser
            runs.verify(words[2])
            # A tiny model splits over GPUs in its own way, so the page's split is passed on.
            at = words.index("--tensor-parallel-size")
            made = runs.command("serve", words[2], "--print", "--", *words[at : at + 2]).stdout
            assert shlex.split(made)[3:] == [*words[3:at], *words[at + 2 :], *words[at : at + 2]]
            continue
        command, *rest = (STAND_INS.get(word, word) for word in words[words.index("m3q") + 1 :])
        if ONLY_PARSED & set(words):
            runs.command(command, *rest, "--help")
            continue
        end = rest.index("--") if "--" in rest else len(rest)
        runs.command(command, *rest[:end], *SMALL.get(command, ()), *rest[end:])


def test_python_example_and_plan_file(users_folder, capsys):
    (example,), (plan,) = (
        manual.blocks(manual.ROOT / "docs/python.md", "python"),
        manual.blocks(manual.ROOT / "docs/plan.md", "json5"),
    )
    exec(example, {})
    assert all(float(number) > 0 for number in capsys.readouterr().out.split()[-2:])
    (users_folder / "plan.json").write_text(plan)
    assert "at 8 bits" in runs.command("plan", "SRC", "--plan", "plan.json").stdout


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.+)", (page.parent / name if name else page).read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
