"""`m3q plan` and the manual, against vLLM's own cache sizing, pipeline stages and parser."""

import json
import shlex

import pytest

from m3q.checkpoint.reader import read_config
from m3q.configs.gpus import GIB, Gpus
from m3q.formats.table import PLAIN
from m3q.models.memory import EAGER_OVERHEAD, Layout, token_numbers
from m3q.models.sizes import Blueprint, Build
from tests import manual, runs
from tests.vllm import engine
from tests.vllm.engine import every_release


@pytest.mark.parametrize(("family", "ranks"), [("m2", 1), every_release("m3", 2)])
def test_tokens_that_a_cache_holds(made, family, ranks):
    def sizing(llm):
        cache = llm.llm_engine.vllm_config.cache_config
        return cache.num_gpu_blocks, cache.block_size

    folder = made(family, "mixed")
    blocks, block = engine.with_vllm(sizing, folder, tensor_parallel_size=ranks, block_size=128)
    build = Build.uniform(model := Blueprint.of(read_config(folder)), PLAIN, {})
    kv, index = token_numbers(build, Layout(ranks, 1, False), range(model.architecture.layers))
    assert blocks == engine.ENGINE_ARGUMENTS["kv_cache_memory_bytes"] // (block * 4 * (kv + index))


@pytest.mark.parametrize("card", ["4090", "H100", "RTX-PRO-6000", "B300"])
def test_memory_that_vllm_leaves_for_the_cache(card):
    engine.model_interfaces()
    sizing = pytest.importorskip("vllm.v1.worker.extensible_kv_cache", reason="older releases take a fixed share")
    gpus, weights, graphs, activations = Gpus.parse(card), 15 * GIB, GIB, round(EAGER_OVERHEAD)
    at_start = gpus.each_bytes - GIB  # what m3q assumes of CUDA and NCCL

    def cache_bytes(share):
        return sizing.measure_kv_cache_bytes(
            init_free_memory=at_start,
            free_memory=at_start - weights - graphs,
            committed_bytes=0,
            requested_memory=round(share * gpus.each_bytes),
            transient_peak_bytes=activations,
        )

    planned = gpus.usable_bytes() - weights - graphs - activations
    assert planned == pytest.approx(cache_bytes(gpus.default_utilization), abs=1)
    assert 0 <= cache_bytes(1) - planned < 0.001 * gpus.each_bytes, "the flag withholds nothing"


@pytest.mark.every_release
def test_pipeline_stages():
    engine.model_interfaces()
    from vllm.distributed.utils import get_pp_indices

    for layers, stages in ((60, 7), (62, 3), (62, 4), (24, 5)):
        ours = [(stage.start, stage.stop) for stage in Layout(1, stages, False).stages(layers)]
        assert ours == [get_pp_indices(layers, stage, stages) for stage in range(stages)]


@pytest.mark.every_release
def test_serve_commands_of_a_plan_and_of_the_manual_parse(trained):
    budget = "--gpus", "6xH100", "--context", 1000, "--cache", "fp8", "--json"
    command = json.loads(runs.command("plan", trained("m3"), *budget).stdout)["commands"]["serve"]
    parsed = engine.parsed_by_vllm(shlex.split(command)[2:])
    assert (parsed["max_model_len"], parsed["gpu_memory_utilization"], parsed["kv_cache_dtype"]) == (1000, 0.974, "fp8")
    assert parsed["tensor_parallel_size"] * parsed["pipeline_parallel_size"] == 6
    shown = [words for page in manual.PAGES for words in manual.commands(page) if words[:2] == ["vllm", "serve"]]
    assert shown and all(engine.parsed_by_vllm(words[2:])["model_tag"] == words[2] for words in shown)
