"""`m3q plan` and the manual, against vLLM's own cache sizing, pipeline stages and parser."""

import json
import shlex

import pytest

from m3q.checkpoint.reader import read_config
from m3q.formats.table import PLAIN
from m3q.models.memory import Layout, token_numbers
from m3q.models.sizes import Blueprint, Build
from tests import manual, runs
from tests.vllm import engine


@pytest.mark.parametrize(("family", "ranks"), [("m2", 1), ("m3", 2)])
def test_tokens_that_a_cache_holds(made, family, ranks):
    def sizing(llm):
        cache = llm.llm_engine.vllm_config.cache_config
        return cache.num_gpu_blocks, cache.block_size

    folder = made(family, "mixed")
    blocks, block = engine.with_vllm(sizing, folder, tensor_parallel_size=ranks, block_size=128)
    build = Build.uniform(model := Blueprint.of(read_config(folder)), PLAIN, {})
    kv, index = token_numbers(build, Layout(ranks, 1, False), range(model.architecture.layers))
    assert blocks == engine.ENGINE_ARGUMENTS["kv_cache_memory_bytes"] // (block * 4 * (kv + index))


def test_pipeline_stages():
    engine.model_interfaces()
    from vllm.distributed.utils import get_pp_indices

    for layers, stages in ((60, 7), (62, 3), (62, 4), (24, 5)):
        ours = [(stage.start, stage.stop) for stage in Layout(1, stages, False).stages(layers)]
        assert ours == [get_pp_indices(layers, stage, stages) for stage in range(stages)]


def test_serve_commands_of_a_plan_and_of_the_manual_parse(trained):
    budget = "--gpus", "6xH100", "--context", 1000, "--cache", "fp8", "--json"
    command = json.loads(runs.command("plan", trained("m3"), *budget).stdout)["commands"]["serve"]
    parsed = engine.parsed_by_vllm(shlex.split(command)[2:])
    assert (parsed["max_model_len"], parsed["gpu_memory_utilization"], parsed["kv_cache_dtype"]) == (1000, 0.95, "fp8")
    assert parsed["tensor_parallel_size"] * parsed["pipeline_parallel_size"] == 6
    shown = [words for page in manual.PAGES for words in manual.commands(page) if words[:2] == ["vllm", "serve"]]
    assert shown and all(engine.parsed_by_vllm(words[2:])["model_tag"] == words[2] for words in shown)
