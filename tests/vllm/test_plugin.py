"""m3q's plugin inside real vLLM. Its torch back end runs as it is, so no kernel of the plugin's is replaced."""

import re
import shlex
import subprocess
import sys
from contextlib import nullcontext
from functools import cache, partial
from importlib.metadata import version

import pytest
import torch

from m3q.errors import InputError
from tests import runs, tiny
from tests.formats import toy
from tests.vllm import engine, reference
from tests.vllm.decoded import decoded_twin
from tests.vllm.engine import every_release
from tests.vllm.plans import DENSE_WIDTHS, with_every_width
from tests.vllm.reference import PROMPT, assert_matches

EXPERT = "language_model.model.layers.1.block_sparse_moe.experts.3"
ON_LOAD = {"quantization": "autoround_mixed"}


@pytest.fixture(scope="module")
def every_width(trained, tmp_path_factory):
    """`every_width("m3")` is `quantize`'s output with all widths and a packed head and embedding, and its logprobs."""

    @cache
    def of(family):
        folder = with_every_width(
            trained(family), tmp_path_factory.mktemp(family), (1, 2) if family == "m3" else (0, 1)
        )
        return folder, reference.logprobs(decoded_twin(trained(family), folder))

    return of


@pytest.mark.every_release
@pytest.mark.parametrize("family", ["m2", "m3", "granite"])
def test_quantize_output_serves_directly(every_width, family):
    def score_and_count_decoded_rows(llm):
        def inside(model):
            methods = (getattr(module, "quant_method", None) for module in model.modules())
            runs = (run for method in methods for run in getattr(getattr(method, "weights", None), "_runs", ()))
            return sum(len(run) for run in runs if isinstance(run, torch.Tensor))

        return engine.logprobs_from(llm, PROMPT), llm.apply_model(inside)[0]

    folder, expected = every_width(family)
    found, decoded_rows = engine.with_vllm(score_and_count_decoded_rows, folder)
    assert_matches(found, expected)
    # vLLM fuses M3's BF16 indexer with q, k and v, which must stay packed.
    assert decoded_rows == sum(len(part) for name, part in tiny.read(folder).items() if re.search("index_._proj", name))


@pytest.mark.every_release
def test_stored_head_is_used_beside_a_packed_embedding_that_the_config_ties_it_to(editable, tmp_path):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)

    source = editable("granite", add_head)
    folder = with_every_width(source, tmp_path, (0, 1), dense_widths={"embedding": 8})
    assert_matches(engine.prompt_logprobs(folder, PROMPT), reference.logprobs(decoded_twin(source, folder)))


@pytest.mark.parametrize("family", [every_release("m2"), "m3", "granite"])
def test_output_declared_as_by_release_0_1_is_served(made, tmp_path, family):
    def as_it_was(config):
        config["quantization_config"]["quant_method"] = "auto-round"
        config["quantization_config"].pop("vllm_backend", None)
        for part in (config, config.get("text_config", {})):
            part.pop("transformers_weights", None)

    folder = runs.edited(made(family, "mixed"), tmp_path / "old", config=as_it_was)
    assert_matches(engine.prompt_logprobs(folder, PROMPT), reference.logprobs(decoded_twin(made(family, None), folder)))


@pytest.mark.parametrize(("family", "text_only"), [("m2", False), ("m3", False), every_release("m3", True)])
def test_autoround_mixed_is_served(every_width, tmp_path, family, text_only):
    folder, expected = every_width(family)
    export = runs.convert(folder, tmp_path / "export", "vllm-native", *["--text-only"] * text_only).folder
    assert_matches(engine.prompt_logprobs(export, PROMPT, language_model_only=not text_only), expected)


@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        every_release("m3", {"tensor_parallel_size": 2}),
        ("m2", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        every_release("granite", {"tensor_parallel_size": 2}),
    ],
    ids=["tp", "ep", "tied"],
)
def test_two_ranks_match_one(every_width, family, parallel):
    folder, expected = every_width(family)
    assert_matches(engine.prompt_logprobs(folder, PROMPT, **parallel), expected)


@pytest.mark.parametrize(("family", "splits_experts"), [("m3", True), ("m2", False)], ids=["tp", "ep"])
def test_new_format_is_served_on_two_ranks(made, trained, tmp_path, monkeypatch, family, splits_experts):
    toy.install(monkeypatch)
    folder, twin = toy.checkpoint(trained(family), made(family, "mixed"), tmp_path)
    ranks = {"tensor_parallel_size": 2, "enable_expert_parallel": not splits_experts}
    assert_matches(engine.prompt_logprobs(folder, PROMPT, **ranks), reference.logprobs(twin))


@pytest.mark.every_release
def test_trellis_is_served_on_two_ranks_and_refused_with_no_plugin(tmp_path):
    """Experts are two Hadamard blocks wide, so that each tensor-parallel rank has one. The vocabulary is odd."""
    source = tiny.build(tmp_path / "source", tiny.m2_config(layers=1, intermediate_size=256, vocab_size=291), steps=10)
    folder = with_every_width(source, tmp_path, [0], "trellis", DENSE_WIDTHS | {"head": 5})
    with pytest.raises(engine.VllmError, match="Unknown quantization method: autoround_mixed"):
        engine.stock_logprobs(folder, PROMPT)
    expected = reference.logprobs(decoded_twin(source, folder))
    for by_expert in (False, True):
        found = engine.prompt_logprobs(folder, PROMPT, tensor_parallel_size=2, enable_expert_parallel=by_expert)
        assert_matches(found, expected)


@pytest.mark.parametrize("family", ["m3", "granite"])
def test_rounding_on_load_equals_quantize_with_the_same_plan(every_width, trained, family):
    folder, expected = every_width(family)
    settings = {"m3q": {"plan": str(folder / "m3q-plan.json")}}
    assert_matches(engine.prompt_logprobs(trained(family), PROMPT, **ON_LOAD, additional_config=settings), expected)


@pytest.fixture
def block_fp8(editable):
    def to_fp8(tensors):
        for name in [name for name in tensors if re.search(r"(_proj|\.w[123])\.weight", name) and "vision" not in name]:
            scale = tensors[name].float().abs().max() / 448
            tensors[f"{name}_scale_inv"] = scale.expand([-(-size // 128) for size in tensors[name].shape])
            tensors[name] = (tensors[name] / scale).clamp(-448, 448).to(torch.float8_e4m3fn)

    return partial(
        editable, change=to_fp8, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}
    )


@pytest.mark.parametrize("family", ["m2", every_release("m3")])
def test_block_fp8_is_rounded_on_load(block_fp8, tmp_path, family):
    source = block_fp8(family)
    flags = "--effort", "rtn", "--bits", 4, "--dense-bits", 16
    packed = runs.quantize(source, tmp_path / "packed", *flags, calibrated=False).folder
    expected = reference.logprobs(decoded_twin(runs.convert(source, tmp_path / "bf16", "bf16").folder, packed))
    settings = {"m3q": {"bits": 4, "dense_bits": 16}}
    assert_matches(engine.prompt_logprobs(source, PROMPT, **ON_LOAD, additional_config=settings), expected)


def test_fp8_draft_is_refused_on_load(block_fp8):
    """vLLM does not speculate on this CPU, so the draft is loaded here, by the call that its GPU runners make."""

    def load_draft(llm):
        from vllm.config import SpeculativeConfig
        from vllm.model_executor.model_loader import get_model

        config = llm.llm_engine.vllm_config
        target = {"target_model_config": config.model_config, "target_parallel_config": config.parallel_config}
        config.speculative_config = SpeculativeConfig(method="mtp", num_speculative_tokens=1, **target)
        config.speculative_config.draft_model_config.hf_config.num_mtp_modules = 1
        get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)

    with pytest.raises(engine.VllmError, match="does not round an FP8 draft"):
        engine.with_vllm(load_draft, block_fp8("m3"), **ON_LOAD, additional_config={"m3q": {"bits": 4}})


@pytest.mark.every_release
def test_reloading_weights_in_place_is_refused(every_width):
    """Not on M2, where vLLM 0.33 trips over its own norm's loader first."""
    folder, expected = every_width("granite")
    asks_first = not version("vllm").startswith("0.33.")

    def reload_and_score(llm):
        with pytest.raises(InputError, match="cannot be reloaded in place"):
            llm.collective_rpc("reload_weights")
        return engine.logprobs_from(llm, PROMPT) if asks_first else None

    found = engine.with_vllm(reload_and_score, folder)
    if asks_first:
        assert_matches(found, expected)


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        every_release({"enable_lora": True}, "--enable-lora"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"offload_group_size": 2}, "--offload-group-size"),
        ({"load_format": "dummy"}, "--load-format"),
        ({"load_format": "sharded_state"}, "--load-format"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "--weight-transfer-config"),
    ],
    ids=str,
)
def test_what_packed_layers_cannot_do_is_refused_at_the_start(every_width, arguments, flag):
    with pytest.raises(engine.VllmError, match=f"Drop {flag}"):
        engine.with_vllm(lambda llm: None, every_width("m2")[0], **arguments)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop(f"{EXPERT}.w1.scales"), f"{EXPERT}.w1.scales is missing"),
        (lambda tensors: tensors.pop("language_model.model.norm.weight"), "lacks language_model.model.norm"),
        (lambda tensors: tensors[f"{EXPERT}.w2.scales"].fill_(torch.nan), f"{EXPERT}.w2.scales holds NaN"),
        every_release(lambda tensors: tensors.update({f"{EXPERT}.w2.g_idx": torch.ones(128).int()}), "g_idx reorders"),
    ],
)
def test_damaged_tensor_stops_the_start_by_name(every_width, tmp_path, change, named):
    with pytest.raises(engine.VllmError, match=named):
        engine.prompt_logprobs(runs.edited(every_width("m3")[0], tmp_path / "damaged", change), PROMPT)


def test_deleted_shard_stops_the_start(every_width, tmp_path):
    damaged = runs.edited(every_width("m2")[0], tmp_path / "damaged")
    (damaged / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(engine.VllmError, match="model-00002-of-00003"):
        engine.prompt_logprobs(damaged, PROMPT)


def test_vision_tower_is_loaded_and_equals_transformers(every_width, trained, monkeypatch):
    """The image processor needs torchvision, so the patches are given to the tower directly."""
    patches, grid = torch.randn(24, 24, generator=torch.Generator().manual_seed(0)), torch.tensor([[1, 4, 6]])
    monkeypatch.setattr(engine.model_interfaces().SupportsMultiModal, "_mark_tower_model", lambda *_: nullcontext())

    def features(llm):
        return llm.apply_model(lambda model: model.embed_multimodal(pixel_values=patches, image_grid_thw=grid)[0])[0]

    expected = tiny.load(trained("m3")).get_image_features(pixel_values=patches, image_grid_thw=grid).pooler_output
    assert_matches(engine.with_vllm(features, every_width("m3")[0]).detach(), torch.cat(list(expected)).view(6, -1))


@pytest.mark.every_release
@pytest.mark.parametrize("family", ["m2", "m3", "granite"])
def test_vllms_own_parser_takes_every_flag_of_m3q_serve(trained, family):
    rounding = "--bits", 3.2, "--dense-bits", 16  # two ranks would cut the one group of a tiny packed o_proj
    printed = runs.command("serve", trained(family), "--print", "--gpus", 6, "--cache", "fp8", *rounding).stdout
    parsed = engine.parsed_by_vllm(shlex.split(printed)[2:])
    assert (parsed["host"], parsed["tensor_parallel_size"], parsed["pipeline_parallel_size"]) == ("127.0.0.1", 2, 3)
    assert parsed["enable_expert_parallel"] and parsed["additional_config"] == {"m3q": {"bits": 3.2, "dense_bits": 16}}
    assert parsed["tool_call_parser"]
    assert parsed["attention_config"].indexer_kv_dtype == ("fp8" if family == "m3" else "auto")


def test_entry_point_imports_nothing_until_vllm_calls_it():
    probe = "import sys, m3q.loaders.plugin; assert not {'torch', 'vllm', 'regex'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", probe], check=True)
