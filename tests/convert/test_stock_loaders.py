"""transformers either loads an output right, or refuses it. `tests/vllm` holds vLLM to the same."""

import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from tests import runs, tiny
from tests.quantize.test_run import as_block_fp8, as_mxfp8

pytestmark = pytest.mark.every_release  # the oldest vLLM brings the oldest transformers and compressed-tensors
RTN = "--effort", "rtn"
WAY_OUT = "m3q convert --target bf16"
NVFP4_WITHOUT_MODELOPT = "nvfp4", *RTN, "--dialect", "compressed-tensors"


def loaded(folder):
    has_tower = "vision_config" in AutoConfig.from_pretrained(folder)
    auto_class = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    return auto_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)


def assert_loads_right(folder, source, scratch):
    """It must be far closer to the decoded weights than those are to the source."""
    model, report = loaded(folder)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    if not getattr(model, "is_quantized", False):
        model.float()  # transformers 5.20 decodes MXFP8 to BF16, whatever was asked for
    with torch.no_grad():
        found = model(input_ids=tiny.windows(2, 48, seed=6)).logits
    expected = runs.logits(runs.convert(folder, scratch / "decoded", "bf16").folder, 2)
    assert (found - expected).abs().median() < 0.5 * (runs.logits(source, 2) - expected).abs().median()


@pytest.mark.parametrize(
    "output",
    [
        ("m2", "mixed"),
        ("m3", "mixed"),
        ("m2", "mixed", "vllm-native"),
        ("granite", "mixed", "vllm-native"),
        ("m2", "by layer", "vllm-native"),  # every layer would be decoded at the first one's width
        ("m3", "by layer", "vllm-native"),
        ("granite", "by layer", "vllm-native"),  # its experts would not be found
        ("m2", None, "nvfp4", *RTN),
        ("m2", None, *NVFP4_WITHOUT_MODELOPT),  # the global scales would be dropped
        ("m2", None, "mxfp4", *RTN, "--dense-format", "mxfp8"),
        ("granite", None, "mxfp4", *RTN),
        ("m3", None, "vllm-native", "--text-only"),
    ],
    ids=lambda output: " ".join(map(str, output)),
)
def test_transformers_refuses_what_it_would_misread_and_still_opens_the_config_and_tokenizer(made, output):
    folder = made(*output)
    assert AutoTokenizer.from_pretrained(folder)("a")["input_ids"]
    with pytest.raises(ValueError, match=WAY_OUT):
        loaded(folder)


def test_m3s_text_class_refuses_too(made):
    from transformers import MiniMaxM3VLForCausalLM

    with pytest.raises(ValueError, match=WAY_OUT):
        MiniMaxM3VLForCausalLM.from_pretrained(made("m3", "mixed"))


@pytest.mark.parametrize("family", ["m2", "m3", "granite"])
def test_the_way_out_loads(made, family):
    assert not loaded(made(family, "mixed", "bf16"))[1]["missing_keys"]


@pytest.mark.parametrize(("bits", "dense_bits"), [(4, 8), (2, 4)])
def test_transformers_loads_m2_with_one_width_for_all_experts(trained, tmp_path, bits, dense_bits):
    flags = *RTN, "--mix", "layer", "--bits", bits, "--dense-bits", dense_bits
    packed = runs.quantize(trained("m2"), tmp_path / "packed", *flags, calibrated=False).folder
    assert_loads_right(runs.convert(packed, tmp_path / "native").folder, trained("m2"), tmp_path)


@pytest.mark.parametrize("cache", ["bf16", "fp8"])
def test_transformers_loads_m2_in_mxfp4(trained, tmp_path, cache):
    flags = *RTN, "--cache", cache, "--samples", 2, "--calib", runs.windows_file(tmp_path)
    assert_loads_right(runs.convert(trained("m2"), tmp_path / "out", "mxfp4", *flags).folder, trained("m2"), tmp_path)


@pytest.mark.parametrize(
    ("family", "encode", "section"),
    [
        ("m2", as_block_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        ("m3", as_mxfp8, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
    ],
)
def test_transformers_loads_the_official_fp8_formats(trained, editable, tmp_path, family, encode, section):
    def to_fp8(tensors):
        for name in [name for name in tensors if re.search(r"(_proj|\.w[123])\.weight", name) and "vision" not in name]:
            parts, _ = encode(tensors[name].float())
            tensors.update({name.removesuffix("weight") + suffix: part for suffix, part in parts.items()})

    ignored = ["lm_head", "vision_tower", "multi_modal_projector", "patch_merge_mlp"] if family == "m3" else []
    source = editable(family, to_fp8, quantization_config=section | {"ignored_layers": ignored})
    assert_loads_right(runs.convert(source, tmp_path / "native").folder, trained(family), tmp_path)
