"""`convert --target vllm-native` and `bf16` change no value, so stock vLLM must give what their input gives."""

import json

import pytest
import torch

from tests import runs, tiny
from tests.vllm import engine, reference
from tests.vllm.decoded import decoded_twin
from tests.vllm.engine import every_release
from tests.vllm.reference import PROMPT, assert_matches


def quantized(source, tmp_path, *flags):
    return runs.quantize(source, tmp_path / "quantized", "--effort", "rtn", *flags).folder


# Packed q, k and v beside M3's BF16 indexer need the plugin, so by default those stay at 16 bits.
@pytest.mark.parametrize(
    ("family", "expert_widths", "dense_bits", "text_only"),
    [
        every_release("m2", (2, 3), 8, False),
        ("m2", (4, 8), 16, False),
        every_release("m3", (3, 4), None, False),
        ("m3", (2, 3), 16, True),
        every_release("granite", (3, 4), 8, False),
        ("granite", (2, 3), 16, False),
    ],
    ids=str,
)
def test_one_width_a_layer_is_served_with_no_plugin(trained, tmp_path, family, expert_widths, dense_bits, text_only):
    flags = "--mix", "layer", "--bits", sum(expert_widths) / 2, *(("--dense-bits", dense_bits) if dense_bits else ())
    packed = quantized(trained(family), tmp_path, *flags)
    export = runs.convert(packed, tmp_path / "export", "vllm-native", *["--text-only"] * text_only)

    groups = export.json("config.json")["quantization_config"]["config_groups"].values()
    assert {group["weights"]["num_bits"] for group in groups} == {*expert_widths, dense_bits or 8} - {16}
    found = engine.stock_logprobs(export.folder, PROMPT, language_model_only=not text_only)
    assert_matches(found, reference.logprobs(decoded_twin(trained(family), packed)))


@pytest.mark.parametrize("family", ["m2", "m3", "granite"])
def test_bf16_export_of_mixed_widths_is_served(trained, tmp_path, family):
    packed = quantized(trained(family), tmp_path)
    export = runs.convert(packed, tmp_path / "export", "bf16")

    expected = reference.logprobs(decoded_twin(trained(family), packed, torch.bfloat16))
    assert_matches(engine.stock_logprobs(export.folder, PROMPT), expected)


@pytest.mark.parametrize("family", ["m2", every_release("m3"), "granite"])
def test_transformers_resave_is_served_once_converted(trained, tmp_path, family):
    for part in (tiny.load(trained(family)), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "resaved")
    export = runs.convert(tmp_path / "resaved", tmp_path / "export", "vllm-native")

    assert_matches(engine.stock_logprobs(export.folder, PROMPT), reference.logprobs(trained(family)))


@pytest.mark.parametrize("family", ["m2", "m3", "granite"])
@pytest.mark.parametrize("conversion", [every_release(()), ("vllm-native",)], ids=["quantize", "vllm-native"])
def test_widths_by_expert_are_refused_with_no_plugin(made, family, conversion):
    is_for_transformers_too = family == "granite" and not conversion
    refusal = "install m3q beside vLLM" if is_for_transformers_too else "Unknown quantization method: autoround_mixed"
    with pytest.raises(engine.VllmError, match=refusal):
        engine.stock_logprobs(made(family, "mixed", *conversion), PROMPT)


def test_targets_that_miss_vllms_name_for_the_experts_are_noticed(trained, tmp_path):
    packed = quantized(trained("m2"), tmp_path, "--mix", "layer", "--bits", 4, "--dense-bits", 16)
    export = runs.convert(packed, tmp_path / "export", "vllm-native")
    config = export.json("config.json")
    for group in config["quantization_config"]["config_groups"].values():
        group["targets"] = [r"re:.*\.block_sparse_moe\.experts\..*"]  # the tensors' name; vLLM's module is `mlp`
    (export.folder / "config.json").write_text(json.dumps(config))

    with pytest.raises(engine.VllmError, match=r"weight_(packed|scale|shape)"):
        engine.stock_logprobs(export.folder, PROMPT)
