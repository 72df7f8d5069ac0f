"""Qwen3-MoE and GLM-4 MoE in real vLLM, with the plugin and without."""

import pytest
from transformers import AutoModelForCausalLM

from tests import runs
from tests.vllm import engine, reference
from tests.vllm.decoded import decoded_twin
from tests.vllm.plans import with_every_width
from tests.vllm.reference import PROMPT, assert_matches

pytestmark = pytest.mark.parametrize("family", ["qwen3", "glm4"])
RTN = "--effort", "rtn"


@pytest.mark.every_release
def test_mixed_widths_are_served_by_the_plugin(made, family, tmp_path):
    """With a packed embedding, for which GLM's class does not ask the plugin."""
    folder = with_every_width(made(family, None), tmp_path, (0, 2) if family == "qwen3" else (1, 2))
    assert_matches(engine.prompt_logprobs(folder, PROMPT), reference.logprobs(decoded_twin(made(family, None), folder)))


@pytest.mark.parametrize("conversion", [(), ("vllm-native",)], ids=["quantize", "vllm-native"])
def test_mixed_widths_are_refused_with_no_plugin(made, family, conversion):
    with pytest.raises(engine.VllmError, match="Unknown quantization method: autoround_mixed"):
        engine.stock_logprobs(made(family, "mixed", *conversion), PROMPT)


@pytest.mark.parametrize(
    "output", [("mixed",), ("by layer", "vllm-native"), (None, "nvfp4", *RTN), (None, "mxfp4", *RTN)], ids=str
)
def test_transformers_refuses_quantized_outputs(made, family, output):
    with pytest.raises(ValueError, match="m3q convert --target bf16"):
        AutoModelForCausalLM.from_pretrained(made(family, *output))


@pytest.mark.every_release
def test_one_width_a_layer_is_served_with_no_plugin(trained, family, tmp_path):
    flags = *RTN, "--mix", "layer", "--bits", 4, "--dense-bits", 8
    packed = runs.quantize(trained(family), tmp_path / "packed", *flags, calibrated=False).folder
    found = engine.stock_logprobs(runs.convert(packed, tmp_path / "native").folder, PROMPT)
    assert_matches(found, reference.logprobs(decoded_twin(trained(family), packed)))


@pytest.mark.parametrize("target", ["nvfp4", "mxfp4"])
def test_fp4_is_served_with_no_plugin(made, family, target):
    folder = made(family, None, target, *RTN)
    assert_matches(engine.stock_logprobs(folder, PROMPT), reference.logprobs(decoded_twin(made(family, None), folder)))
