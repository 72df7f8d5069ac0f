"""m3q copies only what belongs to a model, destroys nothing of the user's, and gives each output a true card."""

import json
import shutil

import pytest
import torch

from tests import runs, tiny
from tests.runs import convert, quantize, verify

RTN = ("--effort", "rtn")
PRIVATE = "hunter2"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


@pytest.mark.parametrize("command", ["quantize", "convert"])
def test_only_what_belongs_to_a_model_is_copied(editable, tmp_path, command):
    source = editable("m2", auto_map={"AutoConfig": "custom.Config"})
    belongs = dict.fromkeys(
        ["LICENSE-MODEL.txt", "Notice", "COPYING.LESSER", "generation_config.json", "merges.txt"], "{}"
    )
    belongs |= {"custom.py": "from .helpers import x", "helpers.py": "", "modeling_minimax_m2.py": ""}
    belongs |= {"processing_minimax.py": "", "LICENSE.html": ""}
    belongs |= {"dspark/config.json": "{}", "dspark/model.safetensors": "", "additional_chat_templates/a.jinja": ""}
    private = [
        ".env",
        "chats.jsonl",
        "notes.md",
        "train.py",
        "license_key.txt",
        "tokenizer_data.json",
        "vocab.json.bak",
    ]
    private += ["wandb/run/config.json", "dspark/.env", "drafts/README.md", "checkpoint-500/model.safetensors"]
    private += ["lora-draft/adapter_model.safetensors", "dspark/eval.safetensors", "processing_logs.py", "license.py"]
    write(source, belongs | dict.fromkeys(private, PRIVATE) | {f"logs/{n}.txt": PRIVATE for n in range(30)})

    output = tmp_path / "out"
    run = quantize(source, output, *RTN, calibrated=False) if command == "quantize" else convert(source, output)
    written = runs.contents(output)
    assert not any(PRIVATE.encode() in content for content in written.values())
    assert belongs.keys() <= written.keys()
    assert run.manifest["left_out"].keys() == {*private, "logs"}
    verify(output, "--source", source)


def test_output_shares_no_bytes_with_its_source_unless_asked(made, tmp_path):
    source = shutil.copytree(made("m2", "mixed"), tmp_path / "source")
    before = runs.contents(source)
    for shard in convert(source, tmp_path / "out").folder.glob("*.safetensors"):
        shard.write_bytes(b"other")
    assert runs.contents(source) == before
    linked = convert(source, tmp_path / "linked", "vllm-native", "--link").folder
    assert all(shard.stat().st_nlink == 2 for shard in linked.glob("*.safetensors"))
    verify(linked)


@pytest.mark.parametrize("name", ["README.md", "chat_template.jinja", "m3q-plan.json", "LICENSE"])
def test_overwrite_refuses_a_file_that_the_user_edited_or_added(made, tmp_path, name):
    source = shutil.copytree(made("m2", "mixed"), tmp_path / "source")
    output = convert(source, tmp_path / "out").folder
    (source / "LICENSE").write_text("theirs")
    with (output / name).open("a") as file:
        file.write("mine")
    before = runs.contents(output)
    assert f"{name} is not as m3q wrote it" in convert(source, output, "bf16", "--overwrite", status=2).stderr
    assert runs.contents(output) == before


def test_scores_in_the_card_are_m3qs_own(made, tmp_path):
    output = shutil.copytree(made("m2", "mixed", "vllm-native"), tmp_path / "out")
    runs.evaluate(output, tmp_path / "report", "kl", "--limit", 1, "--seq-len", 16, "--update-card")
    assert not verify(output)["warnings"]
    assert "README.source.md" not in runs.contents(convert(output, tmp_path / "bf16", "bf16").folder)
    assert (
        "None have been"
        in (convert(made("m2", "mixed"), output, "bf16", "--overwrite").folder / "README.md").read_text()
    )
    assert not (output / "m3q-kl.png").exists()


def test_file_written_during_a_run_is_set_aside(made, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        runs.FailingRenames(patch, at="config.json")
        convert(made("m2", "mixed"), tmp_path / "out", status=1)
    monkeypatch.setattr("m3q.quantize.output.require_replaceable", lambda out, _: write(out, {"README.md": "mine"}))
    assert "README.md.kept" in convert(made("m2", "mixed"), tmp_path / "out").stderr
    assert (tmp_path / "out/README.md.kept").read_text() == "mine"


def test_no_ancestor_is_overwritten(trained, tmp_path):
    original = convert(trained("m2"), tmp_path / "original", "bf16").folder
    packed = quantize(original, tmp_path / "packed", *RTN, calibrated=False).folder
    decoded = convert(packed, tmp_path / "decoded", "bf16").folder
    before = runs.contents(original)
    for given, ancestor in ((packed, original), (decoded, original), (decoded, packed)):
        assert "never writes there" in convert(given, ancestor, "vllm-native", "--overwrite", status=2).stderr
    assert "never writes there" in quantize(decoded, original, *RTN, "--overwrite", calibrated=False, status=2).stderr
    assert runs.contents(original) == before


def test_every_output_has_its_own_true_card(editable, tmp_path):
    source, adapter = editable("m2"), tmp_path / "my-adapter"
    write(source, {"README.md": "---\nlicense: mit\n---\nGSM8K 94.8"})
    write(adapter, {"adapter_config.json": json.dumps({"peft_type": "LORA", "lora_alpha": 1})})
    factors = {"lm_head.lora_A.weight": torch.ones(1, 128), "lm_head.lora_B.weight": torch.ones(288, 1) / 100}
    tiny.save_file(factors, adapter / "adapter_model.safetensors")

    packed = quantize(source, tmp_path / "packed", *RTN, "--bits", 2, "--lora", adapter, calibrated=False).folder
    decoded = convert(packed, tmp_path / "decoded", "bf16").folder
    again = quantize(decoded, tmp_path / "again", *RTN, "--bits", 4, calibrated=False)
    cards = [(folder / "README.md").read_text() for folder in (packed, decoded, again.folder)]
    assert all('license: "mit"' in card and "94.8" not in card and str(tmp_path) not in card for card in cards)
    assert all("`my-adapter`" in card for card in cards)
    assert all("rounded to 2 bits before" in card and "unquantized" not in card for card in cards[1:])
    assert (again.folder / "README.source.md").read_text().endswith("94.8")
    assert again.manifest["source"]["is_rounded"] and "errors add up" in again.stderr
