"""`--target vllm-native` changes names and layouts, and no value."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from m3q.formats.integer import round_to_nearest
from m3q.formats.table import INT
from tests import runs, tiny
from tests.runs import convert, verify

EXPERT = "model.layers.1.block_sparse_moe.experts.3"
TRANSFORMERS_NAMES = {
    r"^language_model\.model\.": "model.language_model.",
    r"^language_model\.": "",
    r"self_attn\.index_": "self_attn.indexer.",
    r"block_sparse_moe\.e_score": "mlp.gate.e_score",
    r"block_sparse_moe": "mlp",
    r"\.w1\b": ".gate_proj",
    r"\.w2\b": ".down_proj",
    r"\.w3\b": ".up_proj",
    r"^vision_tower\.vision_model\.(encoder\.)?": "model.vision_tower.",
    r"patch_embedding": "proj",
    r"^multi_modal": "model.multi_modal",
    r"^patch_merge_mlp\.": "model.multi_modal_projector.merge_",
}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(found[name].float(), tensor.float()), name


def transformers_name(name):
    for pattern, replacement in TRANSFORMERS_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def as_published(folder, copy):
    """transformers' names and config, packed gate_up_proj, and second copies of the head and the vision tower."""
    from transformers import AutoConfig

    def rename(tensors):
        official = dict(tensors)
        tensors.clear()
        tensors |= {transformers_name(name): tensor for name, tensor in official.items()}
        tensors |= {name: t for name, t in official.items() if re.match(r"language_model.lm_head|vision|patch", name)}
        for gate in [name for name in tensors if re.search(r"(mlp|shared_experts)\.gate_proj", name)]:
            halves = tensors.pop(gate), tensors.pop(gate.replace("gate_", "up_"))
            tensors[gate.replace("gate_", "gate_up_")] = torch.cat(halves, dim=1)

    def resave(config):
        section = config.pop("quantization_config")
        entries = {transformers_name(name): entry for name, entry in section["extra_config"].items()}
        entries = {re.sub(r"(mlp|shared_experts)\.(gate|up)_", r"\1.gate_up_", k): v for k, v in entries.items()}
        section |= {"bits": 16, "extra_config": entries, "block_name_to_quantize": "model.language_model.layers"}
        config |= json.loads(AutoConfig.from_pretrained(folder).to_json_string()) | {"quantization_config": section}

    return runs.edited(folder, copy, rename, resave)


@pytest.mark.parametrize("family", ["m2", "m3", "granite"])
def test_widths_by_expert_become_autoround_mixed_in_linked_shards(made, tmp_path, family):
    packed = made(family, "mixed")
    run = convert(packed, tmp_path / "out", "vllm-native", "--link")
    assert "autoround_mixed" in run.stdout and "differ in width" in run.stdout
    assert run.json("config.json")["quantization_config"]["quant_method"] == "autoround_mixed"
    assert_same(runs.decoded_by_auto_round(run.folder), runs.decoded_by_auto_round(packed))
    assert verify(run.folder, "--source", packed)["needs_plugin"]
    assert run.manifest["source"]["name"] == str(made(family, None))
    assert "share their disk space" in run.stderr

    copied = convert(packed, tmp_path / "copied").folder
    assert all(shard.stat().st_nlink == 1 for shard in copied.glob("*.safetensors"))
    assert runs.contents(copied) == runs.contents(run.folder)


@pytest.mark.parametrize(
    ("family", "recipe"), [("m2", "by layer, dense 8"), ("granite", "by layer, dense 8"), ("m3", "by layer")]
)
def test_one_width_a_layer_needs_no_plugin_and_compressed_tensors_reads_it(made, family, recipe):
    packed, native = made(family, recipe), made(family, recipe, "vllm-native")
    assert not verify(native, "--source", made(family, None))["needs_plugin"]
    assert_same(runs.decoded_by_compressed_tensors(native), runs.decoded_by_auto_round(packed))


def test_packed_qkv_beside_the_indexer_stay_packed_and_need_the_plugin(made, tmp_path):
    run = convert(made("m3", "by layer, dense 8"), tmp_path / "out")
    assert "autoround_mixed" in run.stdout and "--dense-bits 16" in run.stdout
    attention = "language_model.model.layers.1.self_attn"
    assert {f"{attention}.q_proj.qweight", f"{attention}.index_q_proj.weight"} <= tiny.read(run.folder).keys()


def test_published_layout_converts_to_the_same_tensors_and_config(made, tmp_path):
    published = as_published(made("m3", "mixed"), tmp_path / "published")
    problems = "\n".join(verify(published, status=1)["problems"])
    assert all(words in problems for words in ("m3q convert", "second copy", "gate_up_proj", "moe_layer_freq"))

    run, expected = convert(published, tmp_path / "out"), made("m3", "mixed", "vllm-native")
    assert_same(tiny.read(run.folder), tiny.read(expected))
    config, wanted = run.json("config.json"), json.loads((expected / "config.json").read_text())
    assert config["quantization_config"] == wanted["quantization_config"]
    assert wanted["text_config"].items() <= config["text_config"].items()
    assert not {"layer_types", "mlp_layer_types", "rope_parameters"} & config["text_config"].keys()
    assert any("second copies" in reason for reason in run.manifest["left_out"].values())


@pytest.mark.parametrize("name", ["lm_head.weight", "patch_merge_mlp.linear_2.bias"])
def test_second_copy_that_differs_is_refused(made, tmp_path, name):
    published = as_published(made("m3", "mixed"), tmp_path / "published")
    damaged = runs.edited(published, tmp_path / "damaged", lambda tensors: tensors[name].view(-1)[-1].add_(1))
    assert name in convert(damaged, tmp_path / "out", status=2).stderr


@pytest.mark.parametrize("family", ["m2", "m3", "granite"])
@pytest.mark.parametrize("original_format", [True, False])
def test_transformers_resave_gets_the_official_names_back(trained, tmp_path, family, original_format):
    tiny.load(trained(family)).save_pretrained(tmp_path / "resaved", save_original_format=original_format)
    tiny.tokenizer().save_pretrained(tmp_path / "resaved")
    output = convert(tmp_path / "resaved", tmp_path / "out").folder
    assert_same(tiny.read(output), tiny.read(trained(family)))
    assert torch.equal(runs.logits(output, 2), runs.logits(trained(family), 2))
    verify(output)


def test_names_that_transformers_5_20_saves_are_restored(trained, tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if ".mlp." in name]:
            tensors[name.replace(".mlp.", ".block_sparse_moe.")] = tensors.pop(name)

    output = convert(runs.edited(trained("m3"), tmp_path / "resaved", rename), tmp_path / "out").folder
    assert_same(tiny.read(output), tiny.read(trained("m3")))


def test_text_only_drops_the_tower_and_says_so(made, tmp_path):
    run = convert(made("m3", "mixed"), tmp_path / "out", "vllm-native", "--text-only")
    before = runs.decoded_by_auto_round(made("m3", "mixed"))
    text = {name.removeprefix("language_model."): t for name, t in before.items() if name.startswith("language")}
    assert_same(runs.decoded_by_auto_round(run.folder), text)
    config = run.json("config.json")
    assert config["architectures"] == ["MiniMaxM3SparseForCausalLM"]
    assert "img_token_compression_config" in config["vision_config"]
    assert any("--text-only" in reason for reason in run.manifest["left_out"].values())
    assert_same(tiny.read(convert(run.folder, tmp_path / "again").folder), tiny.read(run.folder))


def test_gate_and_up_of_different_widths_are_fused_without_loss(made, tmp_path):
    schemes, source = {"w1": INT.scheme(2, 128), "w3": INT.scheme(4, 64)}, tiny.read(made("m2", None))
    rounded = {part: round_to_nearest(source[f"{EXPERT}.{part}.weight"], scheme) for part, scheme in schemes.items()}

    def repack(tensors):
        for part, weight in rounded.items():
            tensors |= {f"{EXPERT}.{part}.{suffix}": tensor for suffix, tensor in INT.encode(weight).items()}

    def declare(config):
        for part, scheme in schemes.items():
            entry = {"bits": scheme.bits, "group_size": scheme.group_size}
            config["quantization_config"]["extra_config"][f"{EXPERT}.{part}"] = entry

    uneven = runs.edited(made("m2", "mixed"), tmp_path / "uneven", repack, declare)
    (problem,) = verify(uneven, status=1)["problems"]
    assert f"{EXPERT}.w1" in problem and f"{EXPERT}.w3" in problem

    run = convert(uneven, tmp_path / "out")
    assert f"{EXPERT}.w1 takes more bytes" in run.stdout
    decoded = runs.decoded_by_auto_round(run.folder)
    assert all(torch.equal(decoded[f"{EXPERT}.{part}.weight"], weight.decode()) for part, weight in rounded.items())
    verify(run.folder, "--source", uneven)


def unpack_gate(tensors):
    for suffix in ("qweight", "qzeros", "scales"):
        del tensors[f"{EXPERT}.w1.{suffix}"]
    tensors[f"{EXPERT}.w1.weight"] = torch.ones(128, 128)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors[f"{EXPERT}.w2.qzeros"].zero_(), "w2.qzeros holds zero points"),
        (lambda tensors: tensors[f"{EXPERT}.w2.scales"].fill_(torch.inf), "w2.scales holds NaN"),
        (lambda tensors: tensors.pop(f"{EXPERT}.w2.scales"), "w2.scales is missing"),
        (unpack_gate, "cannot mix"),
    ],
)
def test_what_cannot_be_served_is_refused_before_writing(made, tmp_path, change, message):
    source = runs.edited(made("m2", "mixed"), tmp_path / "source", change)
    assert message in convert(source, tmp_path / "out", status=2).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("family", ["m2", "m3"])
def test_what_auto_round_itself_wrote_converts_and_gives_its_logits(trained, tmp_path, family):
    peer = [sys.executable, "-m", "tests.convert.auto_round_peer", trained(family), tmp_path / "theirs"]
    subprocess.run(peer, check=True, cwd=Path(__file__).parents[2])
    theirs, expected = next(tmp_path.rglob("config.json")).parent, torch.load(tmp_path / "logits.pt")
    native = convert(theirs, tmp_path / "native").folder
    verify(native, "--source", theirs)
    decode = runs.decoded_by_auto_round if verify(native)["needs_plugin"] else runs.decoded_by_compressed_tensors
    twin = runs.edited(trained(family), tmp_path / "twin")
    tiny.save(twin, decode(native))
    torch.testing.assert_close(runs.logits(twin, 2), expected, atol=2e-3, rtol=0)
    assert not torch.allclose(runs.logits(trained(family), 2), expected, atol=2e-2)
