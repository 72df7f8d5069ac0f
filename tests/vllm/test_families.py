"""Qwen3-MoE and GLM-4 MoE in real vLLM, with the plugin and without."""

import pytest

from tests import runs
from tests.vllm import engine, reference
from tests.vllm.decoded import decoded_twin
from tests.vllm.reference import PROMPT, assert_matches

pytestmark = pytest.mark.parametrize("family", ["qwen3", "glm4"])


def test_mixed_widths_are_served_by_the_plugin(made, family, tmp_path):
    folder = runs.edited(made(family, "mixed"), tmp_path / "mixed")
    assert_matches(engine.prompt_logprobs(folder, PROMPT), reference.logprobs(decoded_twin(made(family, None), folder)))


def test_one_width_a_layer_is_served_with_no_plugin(trained, family, tmp_path):
    flags = "--effort", "rtn", "--mix", "layer", "--bits", 4, "--dense-bits", 8
    packed = runs.quantize(trained(family), tmp_path / "packed", *flags, calibrated=False).folder
    found = engine.stock_logprobs(runs.convert(packed, tmp_path / "native").folder, PROMPT)
    assert_matches(found, reference.logprobs(decoded_twin(trained(family), packed)))


def test_nvfp4_is_served_with_no_plugin(trained, family, tmp_path):
    folder = runs.convert(trained(family), tmp_path / "nvfp4", "nvfp4", "--effort", "rtn").folder
    assert_matches(engine.stock_logprobs(folder, PROMPT), reference.logprobs(decoded_twin(trained(family), folder)))
