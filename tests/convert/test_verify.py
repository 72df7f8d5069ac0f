"""Damage a good checkpoint in each way that vLLM would let through, or stumble over: `verify` names every one."""

import json
import shutil

import pytest
import torch

from tests import runs
from tests.runs import verify

LAYER = "language_model.model.layers.1"
EXPERT = f"{LAYER}.block_sparse_moe.experts.3"
GOOD = {
    "mixed": ("m3", "mixed", "vllm-native"),
    "packed": ("m3", "by layer", "vllm-native"),
    "packed m2": ("m2", "by layer, dense 8", "vllm-native"),
    "modelopt": ("m3", None, "nvfp4", "--effort", "rtn"),
    "modelopt mixed": ("m3", None, "nvfp4", "--effort", "rtn", "--dense-format", "mxfp8"),
    "modelopt mixed m2": ("m2", None, "nvfp4", "--effort", "rtn", "--dense-format", "mxfp8"),
    "mxfp4": ("m3", None, "mxfp4", "--effort", "rtn"),
}


def drop(prefix):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


def rename(old, new):
    return lambda tensors: tensors.update({n.replace(old, new): tensors.pop(n) for n in list(tensors) if old in n})


def fill(name, value):
    return lambda tensors: tensors[name].view(-1).view(torch.uint8)[-tensors[name].itemsize :].fill_(value)


def unquantize_indexer(tensors):
    drop(f"{LAYER}.self_attn.index_k_proj")(tensors)
    tensors[f"{LAYER}.self_attn.index_k_proj.weight"] = torch.ones(32, 128)


def retype_exponents(tensors):
    tensors[f"{EXPERT}.w2.weight_scale"] = tensors[f"{EXPERT}.w2.weight_scale"].view(torch.float8_e8m0fnu)


def rewrite(old, new):
    def change(config):
        text = json.dumps(config["quantization_config"])
        assert json.dumps(old)[1:-1] in text
        config["quantization_config"] = json.loads(text.replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1]))

    return change


def section(**changes):
    return lambda config: config["quantization_config"].update(changes)


def problems(made, tmp_path, good, *flags, **changes):
    return "\n".join(
        verify(runs.edited(made(*GOOD[good]), tmp_path / "damaged", **changes), *flags, status=1)["problems"]
    )


@pytest.mark.parametrize("good", GOOD)
def test_undamaged_copy_passes_with_no_warning(made, tmp_path, good):
    assert not verify(runs.edited(made(*GOOD[good]), tmp_path / "copy", dict, dict))["warnings"]


@pytest.mark.parametrize(
    ("good", "change", "named"),
    [
        ("mixed", drop(f"{LAYER}.self_attn.o_proj"), f"lacks {LAYER}.self_attn.o_proj"),
        ("mixed", drop(f"{LAYER}.block_sparse_moe.shared_experts"), "shared_experts.down_proj"),
        ("mixed", drop(EXPERT), f"lacks {EXPERT}.w2"),
        ("mixed", drop(f"{EXPERT}.w1.scales"), f"{EXPERT}.w1.scales is missing"),
        ("packed", drop(f"{EXPERT}.w1.weight_scale"), f"{EXPERT}.w1.weight_scale is missing"),
        ("modelopt", drop(f"{EXPERT}.w1.weight_scale_2"), f"{EXPERT}.w1.weight_scale_2 is missing"),
        ("mxfp4", drop(f"{EXPERT}.w1.weight_scale"), f"{EXPERT}.w1.weight_scale is missing"),
        ("mixed", drop("patch_merge_mlp.linear_1.bias"), "lacks patch_merge_mlp.linear_1.bias"),
        ("mixed", lambda t: t.update({f"{LAYER}.self_attn.gain.weight": torch.ones(4)}), "gain.weight has no place"),
        ("mixed", rename("experts.3.w1", "experts.3.w4"), f"{EXPERT}.w4"),
        ("packed", rename("experts.3.w1", "experts.3.gate_proj"), "experts.3.gate_proj"),
        ("packed", rename("block_sparse_moe.shared", "mlp.shared"), "mlp.shared_experts.up_proj"),
        ("mixed", lambda t: t.update({"lm_head.weight": t["language_model.lm_head.weight"]}), "second copy"),
        ("mixed", lambda t: t.update({f"{EXPERT}.w2.scales": torch.ones(1, 128)}), f"{EXPERT}.w2.scales is F32"),
        ("mixed", fill(f"{EXPERT}.w2.scales", 255), f"{EXPERT}.w2.scales holds NaN"),
        ("mixed", fill(f"{EXPERT}.w2.qzeros", 0), f"{EXPERT}.w2.qzeros"),
        ("mixed", fill(f"{LAYER}.block_sparse_moe.gate.weight", 255), "gate.weight holds NaN"),
        ("packed", fill(f"{EXPERT}.w2.weight_shape", 1), f"{EXPERT}.w2.weight_shape"),
        ("modelopt", fill(f"{EXPERT}.w2.weight_scale", 0x7F), f"{EXPERT}.w2.weight_scale holds NaN"),
        ("modelopt", fill(f"{EXPERT}.w2.weight_scale_2", 0), f"{EXPERT}.w2.weight_scale_2 must be positive"),
        ("modelopt", lambda t: t[f"{EXPERT}.w3.weight_scale_2"].mul_(2), f"{EXPERT}.w3.weight_scale_2"),
        ("mxfp4", fill(f"{EXPERT}.w2.weight_scale", 255), f"{EXPERT}.w2.weight_scale holds NaN"),
        ("packed", lambda t: t[f"{EXPERT}.w2.weight_scale"].zero_(), f"{EXPERT}.w2.weight_scale holds only zeros"),
        ("mxfp4", retype_exponents, "is F8_E8M0"),
        ("modelopt mixed", unquantize_indexer, "index_k_proj is unquantized"),
    ],
)
def test_damaged_tensors_are_named(made, tmp_path, good, change, named):
    assert named in problems(made, tmp_path, good, tensors=change)


@pytest.mark.parametrize(
    ("good", "change", "named"),
    [
        ("mixed", lambda c: c["text_config"].pop("n_shared_experts"), "lacks text_config.n_shared_experts"),
        ("mixed", lambda c: c["text_config"].pop("rope_theta"), "lacks text_config.rope_theta"),
        ("mixed", lambda c: c["text_config"].pop("num_experts_per_tok"), "num_experts_per_tok"),
        ("mixed", lambda c: c["text_config"].pop("hidden_size"), "hidden_size"),
        ("mixed", lambda c: c["text_config"].pop("moe_layer_freq"), "moe_layer_freq"),
        ("mixed", lambda c: c["text_config"]["sparse_attention_config"].pop("sparse_topk_blocks"), "topk_blocks"),
        ("mixed", lambda c: c["text_config"].update(hidden_act="silu"), "hidden_act 'silu'"),
        ("mixed", lambda c: c["text_config"].update(swiglu_beta=0), "swiglu_beta 0"),
        ("modelopt", rewrite("patch_merge_mlp", "lm_head"), "patch_merge_mlp.linear_1"),
        ("mixed", lambda c: c["vision_config"].pop("img_token_compression_config"), "img_token_compression"),
        ("mixed", lambda c: c.update(architectures=["MiniMaxM3SparseForCausalLM"]), "text-only"),
        ("packed m2", lambda c: c.pop("scoring_func"), "lacks scoring_func"),
        ("packed m2", lambda c: c.update(use_routing_bias=False), "use_routing_bias"),
        ("mixed", lambda c: c.pop("quantization_config"), "no entry of config.json reaches it"),
        ("mixed", rewrite("block_sparse_moe.shared", "mlp.shared"), "mlp.shared_experts.up_proj, which matches no"),
        ("mixed", rewrite("experts.3.w1", "experts.3.w9"), "experts.3.w9, which matches no module"),
        ("mixed", section(group_size=64), "config.json makes it GPTQ"),
        ("mixed", section(extra_config=[1]), "malformed"),
        ("mixed", section(quant_method="awq", bits=4, zero_point=True), "config.json makes it AWQ"),
        ("mixed", section(packing_format="auto_round"), "packed as auto_round"),
        ("packed", rewrite(r"\d+\.\w+", r"\d+\.w[123]"), "block_sparse_moe.experts"),
        ("packed", rewrite(r"\d+\.\w+", r"(\d+"), "does not run"),
        ("packed m2", rewrite(r"\w+\.experts", r"block_sparse_moe\.experts"), "no entry of config.json reaches it"),
        ("packed m2", rewrite("k_proj", "key_proj"), "qkv_proj"),
        ("modelopt", rewrite("self_attn.o_proj", "self_attn.out"), "o_proj"),
        ("modelopt", section(quant_algo="NVFP4"), "with an input scale"),
        ("modelopt mixed m2", rewrite("mlp.experts", "block_sparse_moe.experts"), "no entry of config.json"),
        ("mxfp4", rewrite("mxfp4-pack", "nvfp4-pack"), "nvfp4-pack-quantized"),
    ],
)
def test_damaged_config_is_named(made, tmp_path, good, change, named):
    assert named in problems(made, tmp_path, good, config=change)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("model-00002-of-00004.safetensors", None, "model-00002-of-00004.safetensors is missing"),
        ("model-00002-of-00004.safetensors", "\x08\0\0\0\0\0\0\0{}      ", "lacks it"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", "{}", "tokenizer.json does not load"),
        ("tokenizer_config.json", None, "tokenizer_config.json is missing"),
        ("chat_template.jinja", None, "no chat template"),
        ("chat_template.jinja", "{% for m in messages %}", "does not parse"),
    ],
)
def test_damaged_file_is_named(made, tmp_path, name, content, named):
    folder = shutil.copytree(made(*GOOD["mixed"]), tmp_path / "damaged")
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    assert named in runs.command("verify", folder, status=1).stdout


def swap_experts(tensors):
    for name in [name for name in tensors if name.startswith(f"{EXPERT}.w2")]:
        tensors[name] = tensors[name.replace("experts.3", "experts.4")]


@pytest.mark.parametrize(
    ("good", "against", "change", "named"),
    [
        ("modelopt", None, lambda t: t[f"{EXPERT}.w2.weight_scale_2"].mul_(2), f"{EXPERT}.w2 differs"),
        ("mxfp4", None, swap_experts, f"{EXPERT}.w2 differs"),
        ("packed", "by layer", lambda t: t[f"{EXPERT}.w1.weight_packed"][0, 0].add_(1), f"{EXPERT}.w1 differs"),
        ("mixed", None, lambda t: t[f"{LAYER}.block_sparse_moe.e_score_correction_bias"].round_(), "bias differs"),
        ("mixed", None, lambda t: t["patch_merge_mlp.linear_1.bias"].add_(1), "linear_1.bias differs"),
    ],
)
def test_wrong_values_show_only_against_the_source(made, tmp_path, good, against, change, named):
    assert named in problems(made, tmp_path, good, "--source", made("m3", against), tensors=change)
    verify(tmp_path / "damaged")


def test_changed_side_file_shows_against_the_source(made, tmp_path):
    folder = shutil.copytree(made(*GOOD["mixed"]), tmp_path / "changed")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert "chat_template.jinja differs" in verify(folder, "--source", made("m3", None), status=1)["problems"][0]


def test_mixed_widths_under_auto_rounds_name_pass_with_a_warning_about_stock_vllm(made, tmp_path):
    assert not verify(made("m3", "mixed"))["warnings"]
    report = verify(runs.edited(made("m3", "mixed"), tmp_path / "named", config=section(quant_method="auto-round")))
    assert report["needs_plugin"] and "misreads" in report["warnings"][0]


def test_missing_folder_is_refused_and_not_a_failed_check():
    assert "/no/such" in runs.command("verify", "/no/such", status=2).stderr


@pytest.mark.parametrize("key", ["rope_theta", "routed_scaling_factor", "num_experts_per_tok", "swiglu_limit"])
def test_changed_config_value_shows_against_the_source(made, tmp_path, key):
    source = made("m3", None)
    assert key in problems(
        made, tmp_path, "mixed", "--source", source, config=lambda c: c["text_config"].update({key: 1})
    )


def test_block_fp8_m3_fails_since_vllm_drops_its_scales(made, tmp_path):
    def to_fp8(tensors):
        tensors[f"{EXPERT}.w2.weight"] = tensors[f"{EXPERT}.w2.weight"].to(torch.float8_e4m3fn)
        tensors[f"{EXPERT}.w2.weight_scale_inv"] = torch.ones(1, 1)

    assert "is block FP8" in verify(runs.edited(made("m3", None), tmp_path / "fp8", to_fp8), status=1)["problems"][0]


def test_other_tools_spellings_of_a_good_config_pass(made, tmp_path):
    def static_order(config):
        for group in config["quantization_config"]["config_groups"].values():
            group["weights"]["actorder"] = "static"

    verify(runs.edited(made(*GOOD["packed"]), tmp_path / "static", config=static_order))
    verify(runs.edited(made(*GOOD["modelopt"]), tmp_path / "side", config=lambda c: c.pop("quantization_config")))
    flags = "--effort", "rtn", "--bits", 4, "--dense-bits", 16
    packed = runs.quantize(made("m2", None), tmp_path / "packed", *flags, calibrated=False).folder
    for name, listed in (("listed", {"modules_in_block_to_quantize": ["mlp.experts"]}), ("unlisted", {})):
        gptq = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, **listed}}
        verify(runs.edited(packed, tmp_path / name, config=lambda config, gptq=gptq: config.update(gptq)))
