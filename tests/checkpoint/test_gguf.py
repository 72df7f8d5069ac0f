import json
import shutil
import struct

import pytest
import torch
from tokenizers import Tokenizer

from m3q.checkpoint.gguf.tokenizer import tokenizer_files
from m3q.checkpoint.source import Source
from m3q.errors import InputError
from m3q.models.model import Model
from m3q.models.stream import StreamedModel
from m3q.models.tokenizer import load_tokenizer
from tests import llama_cpp, runs, tiny
from tests.hub import REPO

SHORT = "--seq-len", 48, "--limit", 2
EXPERTS = "blk.0.ffn_down_exps.weight"


def opened(path):
    return Model.load(Source.locate(str(path), any_format=True))


@torch.no_grad()
def logits(model, windows):
    stream = StreamedModel(model, windows.shape[1], torch.device("cpu"))
    hidden = stream.embed(windows)
    for index in range(model.architecture.layers):
        stream.layer(index)(hidden)
    return stream.head()(hidden)


def inspected(name):
    return json.loads(runs.command("inspect", name, "--json").stdout)


def kl_of(report):
    return [entry["results"]["kl"]["mean"] for entry in report["checkpoints"]]


@pytest.fixture(scope="module")
def quantized(trained, tmp_path_factory):
    """The parts of a split file, in a folder of their own."""
    return llama_cpp.write(trained("m2"), tmp_path_factory.mktemp("gguf") / "m2-Q4_0.gguf", "Q4_0", split=10)


@pytest.mark.parametrize(
    ("family", "fused"), [("m2", False), ("m3", False), ("granite", True), ("qwen3", False), ("glm4", True)]
)
def test_unquantized_file_gives_the_logits_of_its_source(trained, tmp_path, family, fused):
    source = trained(family)
    if family == "qwen3":  # llama.cpp has no dense layer in this family
        source = tiny.build(tmp_path / "source", tiny.qwen3_config(mlp_only_layers=[], num_hidden_layers=1), steps=0)
    (path,), windows = llama_cpp.write(source, tmp_path / "model.gguf", fused=fused), tiny.windows(2, 64, 1)
    torch.testing.assert_close(logits(opened(path), windows), logits(Model.open(source), windows), atol=1e-4, rtol=0)


def test_quantized_rows_of_granites_queries_return_to_their_places(trained, tmp_path):
    (path,) = llama_cpp.write(trained("granite"), tmp_path / "model.gguf", "Q8_0")
    model, source = opened(path), Model.open(trained("granite"))
    for role in model.inventory.weights:
        expected = source.weight(role).float()
        assert (model.weight(role) - expected).norm() <= 0.01 * expected.norm(), role


def test_inspect_takes_any_part_or_the_folder_and_names_the_types(quantized):
    first, *others = (inspected(name) | {"checkpoint": ""} for name in (*quantized[::2], quantized[0].parent))
    assert others == [first, first]
    assert (first["family"], first["layout"], first["quant_method"]) == ("minimax_m2", "llama.cpp", "gguf")
    assert (first["stored_bits"], first["problem_count"]) == (4.5, 0)
    assert first["formats_by_role"]["expert"] == first["formats_by_role"]["head"] == ["GGUF Q4_0"]
    assert 0 < sum(part.stat().st_size for part in quantized) - first["total_bytes"] < 10_000


def test_eval_scores_files_beside_each_other_in_the_order_of_their_widths(trained, quantized, tmp_path):
    # Its neighbours are not a file's own, and the report may go among them.
    (tmp_path / "m3q-manifest.json").write_text("of another model")
    finer = [llama_cpp.write(trained("m2"), tmp_path / f"{kind}.gguf", kind)[0] for kind in ("F32", "Q8_0")]
    flags = *finer, "--reference", trained("m2"), *SHORT
    coarse, exact, fine = kl_of(runs.evaluate(quantized[0], tmp_path / "report", "kl", *flags))
    assert exact < 1e-7 < fine < coarse / 10


def test_file_is_plotted_in_the_card_of_the_checkpoint_beside_it(trained, made, quantized, tmp_path):
    own, before = shutil.copytree(made("m2", None), tmp_path / "own"), runs.contents(quantized[0].parent)
    flags = "--reference", trained("m2"), *SHORT, "--update-card"
    runs.evaluate(own, tmp_path / "report", "kl", quantized[0], *flags)
    assert "m3q-kl.png" in (own / "README.md").read_text() and runs.contents(quantized[0].parent) == before
    alone = runs.command("eval", quantized[0], "--tasks", "kl", "-o", tmp_path / "alone", *flags, status=2)
    assert "needs a folder that you can write to" in alone.stderr


def test_chat_gives_the_reply_of_the_source(trained, tmp_path):
    (file,) = llama_cpp.write(trained("m2"), tmp_path / "m2.gguf", "F32")
    flags = "--prompt", "Hello.", "--max-tokens", 6, "--temperature", 0, "--json"
    found, expected = (json.loads(runs.command("chat", it, *flags).stdout) for it in (file, trained("m2")))
    assert found["reply"] + found["reasoning"] == expected["reply"] + expected["reasoning"] != ""


def test_tokenizer_is_the_sources(trained, quantized):
    ours, theirs = (load_tokenizer(Source.locate(str(name), any_format=True)) for name in (quantized[0], trained("m2")))
    text = ours.apply_chat_template([{"role": "user", "content": "naïve  12 猫\n"}], tokenize=False)
    assert ours(text)["input_ids"] == theirs(text)["input_ids"] and ours.decode(ours(text)["input_ids"]) == text
    assert ours.get_vocab() == theirs.get_vocab() and ours.eos_token_id == theirs.eos_token_id


@pytest.mark.parametrize(
    ("rule", "pieces"),
    [
        ("gpt-2", "camelCase|'|S| 12345|./|\n|x"),
        ("refact", "camelCase|'|S| |1|2|3|4|5|./|\n|x"),
        ("qwen2", "camelCase|'S| |1|2|3|4|5|./\n|x"),
        ("glm4", "camelCase|'S| |123|45|./\n|x"),
        ("minimax-m2", "camel|Case'S| |123|45|./\n|x"),
    ],
)
def test_text_is_split_by_the_rule_that_the_file_names(rule, pieces):
    fields = llama_cpp.metadata(tiny.m2_config()) | {"tokenizer.ggml.pre": rule, "tokenizer.ggml.add_bos_token": True}
    tokenizer = Tokenizer.from_str(tokenizer_files("file", fields)["tokenizer.json"].decode())
    text = pieces.replace("|", "")
    assert "|".join(text[a:b] for _, (a, b) in tokenizer.pre_tokenizer.pre_tokenize_str(text)) == pieces
    assert tokenizer.encode("x").tokens == ["<s>", "x"]


def test_hub_file_is_inspected_from_its_headers_and_scored_with_no_whole_download(trained, quantized, hub, tmp_path):
    shutil.copytree(quantized[0].parent, tmp_path / "repo" / "Q4_0")
    (whole,) = llama_cpp.write(trained("m2"), tmp_path / "repo" / "m2-F32.gguf")
    (tmp_path / "repo" / "mmproj-F32.gguf").write_bytes(b"GGUF")
    shutil.copy(trained("m2") / "config.json", tmp_path / "repo")
    hub.publish(tmp_path / "repo")
    choices = f"{REPO}:FILE: Q4_0/{quantized[0].name}, m2-F32.gguf."
    assert choices in " ".join(runs.command("inspect", REPO, status=2).stderr.split())
    assert "GGUF format" in runs.command("quantize", REPO, "--bits", 3, "-o", tmp_path / "out", status=2).stderr
    assert inspected(f"{REPO}:f32")["stored_bits"] == 32 and hub.sent[whole.name] < whole.stat().st_size / 10

    flags = quantized[0], "--reference", f"{REPO}@main:m2-F32.gguf", *SHORT, "--max-disk", "2MB"
    remote, local = kl_of(runs.evaluate(f"{REPO}:Q4_0", tmp_path / "report", "kl", *flags))
    assert remote == local > 1e-5 and not list((tmp_path / "hf").rglob("*.gguf"))
    assert opened(f"{REPO}:Q4_0").architecture.layers == 2
    assert sorted(path.name for path in (tmp_path / "hf").rglob("*.gguf")) == [part.name for part in quantized]


@pytest.mark.parametrize(
    "words", ["quantize --bits 3 -o OUT", "convert --target bf16 -o OUT", "plan --bits 3", "serve --print", "verify"]
)
def test_other_commands_refuse_it_by_name(quantized, tmp_path, words):
    command, *flags = words.replace("OUT", str(tmp_path / "out")).split()
    run = runs.command(command, quantized[0].parent, *flags, status=1 if command == "verify" else 2)
    said = " ".join((run.stdout + run.stderr).split())
    assert "is in the GGUF format" in said and "again" not in said and not (tmp_path / "out").exists()


def after(name, skipped, layout, value):
    """Overwrite a number of the header, so many bytes after a name."""

    def damage(content):
        struct.pack_into(layout, content, content.index(name.encode()) + len(name) + skipped, value)
        return content

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-100], "cut short .* Download it again"),
        (lambda content: content[:2000], "cut short.* Download it again"),
        (lambda content: b"", "damaged, or is not a GGUF file"),
        (lambda content: content + bytes(64), "bytes that belong to no tensor"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda content: content.replace(b"blk.1.attn_q.", b"blk.1.attn_k."), "attn_k.weight twice"),
        (lambda content: content.replace(b"blk.1.attn_q.", b"blk.1.attn\nq."), "control characters"),
        (after("GGUF", 0, ">I", 3), "versions 2 and 3, little-endian"),
        (after("GGUF", 4, "<Q", 2**60), "limit of 4,000,000 values"),
        (after("ggml.tokens", 8, "<Q", 2**40), "limit of 4,000,000 values"),
        (after("ggml.tokens", 16, "<Q", 2**63), "its header is damaged"),
        (after("ggml.tokens", 4, "<I", 9), "value of type 9"),
        (after(EXPERTS, 0, "<I", 2**30), "dimensions"),
        (after(EXPERTS, 4, "<Q", 0), "has the sizes"),
        (after(EXPERTS, 4, "<Q", 100), "not whole blocks of Q4_0"),
        (after(EXPERTS, 32, "<Q", 0), "does not begin where"),
        (after(EXPERTS, 28, "<I", 139), r"type number 139, probably one of ik_llama.cpp's, which m3q does not read"),
        (after(EXPERTS, 28, "<I", 40), "type NVFP4, which m3q does not read"),
    ],
)
def test_damaged_header_is_refused(whole_file, tmp_path, damage, message):
    (path := tmp_path / "model.gguf").write_bytes(damage(bytearray(whole_file)))
    with pytest.raises(InputError, match=message):
        opened(path)


@pytest.fixture(scope="module")
def whole_file(trained, tmp_path_factory):
    return llama_cpp.write(trained("m2"), tmp_path_factory.mktemp("whole") / "model.gguf", "Q4_0")[0].read_bytes()


def test_scale_that_is_not_a_number_is_damage(whole_file, tmp_path):
    (path := tmp_path / "sha256-0123").write_bytes(whole_file)  # as Ollama names it
    name = "model.layers.1.mlp.experts.3.up_proj.ggml_q4_0"
    with path.open("r+b") as file:
        file.seek(opened(path).checkpoint.tensors[name].offset)
        file.write(b"\xff\xff")
    model = opened(path)
    with pytest.raises(InputError, match=f"{name} holds NaN .* damaged"):
        model.weight(model.family.role_of(name.rpartition(".")[0]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"general.architecture": "llama"}}, "architecture 'llama', which m3q cannot run"),
        ({"keys": {"general.type": "adapter"}}, "of the type 'adapter'"),
        ({"keys": {"minimax-m2.rope.scaling.type": "yarn"}}, "rope.scaling.type 'yarn'"),
        ({"keys": {"minimax-m2.expert_gating_func": 1}}, "expert_gating_func 1"),
        ({"keys": {"minimax-m2.expert_count": None}}, "whole number for minimax-m2.expert_count, and has none"),
        ({"keys": {"minimax-m2.block_count": 2**30}}, "no more layers than"),
        ({"keys": {"minimax-m2.expert_count": 4}}, "has no place|calls for"),
        ({"change": lambda tensors: tensors.pop(EXPERTS)}, "lacks model.layers.0.*experts.0.w2"),
        ({"change": lambda tensors: tensors.update({"rope_freqs.weight": torch.ones(8)})}, "rope_freqs.weight, which"),
    ],
)
def test_file_for_another_model_is_refused(trained, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        opened(llama_cpp.write(trained("m2"), tmp_path / "model.gguf", **changes)[0])


def test_parts_that_are_missing_or_swapped_are_refused(quantized, tmp_path):
    first, second, third = (shutil.copy(part, tmp_path) for part in quantized)
    shutil.move(third, second)
    with pytest.raises(InputError, match=r"00003-of-00003\.gguf is missing"):
        opened(first)
    shutil.copy(quantized[1], third)
    with pytest.raises(InputError, match=r"00002-of-00003\.gguf is not the part that its name says"):
        opened(first)
    with pytest.raises(InputError, match="Join the pieces"):
        opened(shutil.copy(first, tmp_path / "model.gguf.part1of2"))
