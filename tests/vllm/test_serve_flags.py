"""The serve command's flags, in real vLLM."""

import shlex

import pytest

from tests import runs
from tests.models.test_draft import with_draft
from tests.vllm import engine

pytestmark = pytest.mark.every_release


def parsed(*words):
    return engine.parsed_by_vllm(shlex.split(runs.command("serve", "--print", *words).stdout)[2:])


def test_with_no_budget_vllm_takes_the_context_that_its_cache_holds(trained):
    flags = parsed(trained("m3"))
    assert flags["attention_backend"] == "TRITON_ATTN"
    arguments = {key: flags[key] for key in ("max_model_len", "attention_backend", "block_size")}
    context = engine.with_vllm(
        lambda llm: llm.llm_engine.vllm_config.model_config.max_model_len,
        trained("m3"),
        kv_cache_memory_bytes=2**21,  # too little for the config's 4,096 tokens
        **arguments,
    )
    assert 128 <= context < 4096


def test_flags_for_two_machines_parse(trained):
    flags = parsed(trained("m3"), "--gpus", "2xDGX-Spark", "--cache", "fp8")
    assert (flags["nnodes"], flags["gpu_memory_utilization"], flags["kv_cache_dtype"]) == (2, 0.9, "fp8")


def test_vllm_finds_the_draft_model_by_these_flags(editable):
    source = with_draft(editable("m3"))
    flags = parsed(source, "--draft", "--gpus", "1x96GB")["speculative_config"]
    assert parsed(source, "--draft", "--", "-sc.num_speculative_tokens", 3)["speculative_config"] == flags | {
        "num_speculative_tokens": 3
    }
    from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig
    from vllm.model_executor.models import ModelRegistry

    if "DSparkMiniMaxDraftModel" not in ModelRegistry.get_supported_archs():
        pytest.skip("this release of vLLM is older than the draft model")
    target = ModelConfig(str(source), max_model_len=512, language_model_only=True)
    found = SpeculativeConfig(**flags, target_model_config=target, target_parallel_config=ParallelConfig())
    assert (found.draft_model_config.model, found.num_speculative_tokens) == (str(source / "dspark"), 7)
    assert found.draft_model_config.architectures == ["DSparkMiniMaxDraftModel"]
    assert found.attention_backend.name == "TRITON_ATTN"
