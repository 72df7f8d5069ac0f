"""`convert --target nvfp4` and `mxfp4`: stock vLLM must read from them the weights that the formats define."""

import re
from dataclasses import dataclass

import pytest
import torch

from tests import runs, tiny
from tests.vllm import engine, reference
from tests.vllm.decoded import decoded_twin
from tests.vllm.engine import every_release
from tests.vllm.reference import PROMPT, TOLERANCE, assert_matches

MODELOPT, COMPRESSED_TENSORS = "modelopt", "compressed-tensors"
INPUT_SCALE = {MODELOPT: "input_scale", COMPRESSED_TENSORS: "input_global_scale"}
LARGEST_NVFP4 = 6 * 448  # a code times a group's scale
GATE_UP_DOWN = ("w1|gate_proj", "w3|up_proj", "w2|down_proj")


@dataclass
class LoadedExperts:
    rounds_activations: bool
    input_scales: torch.Tensor  # [expert, gate/up/down], as the dialect stores them
    largest_inputs: torch.Tensor  # of gate and up, and of down


def exported(source, tmp_path, target, *flags):
    return runs.convert(source, tmp_path / "export", target, "--effort", "rtn", *flags).folder


def loaded_experts(model, suffix):
    return {
        int(re.search(r"layers\.(\d+)", name)[1]): LoadedExperts(
            not module.quant_method.use_a16,
            torch.column_stack([getattr(module, f"{stack}_{suffix}").data for stack in ("w13", "w2")]),
            module.largest_inputs,
        )
        for name, module in model.named_modules()
        if hasattr(module, "largest_inputs")
    }


def stored_input_scales(tensors, layer, suffix):
    def scale(expert, part):
        (name,) = filter(re.compile(rf"layers\.{layer}\.\w+\.experts\.{expert}\.({part})\.{suffix}$").search, tensors)
        return tensors[name].item()

    return torch.tensor([[scale(expert, part) for part in GATE_UP_DOWN] for expert in range(8)])


def has_fp8_linears(folder):
    return any(name.endswith(".weight") and t.dtype == torch.float8_e4m3fn for name, t in tiny.read(folder).items())


# Each family meets each kind of config: one algorithm or several, in either dialect.
@pytest.mark.parametrize(
    ("family", "dialect", "activations", "dense_format"),
    [
        ("m2", MODELOPT, "fp4", "bf16"),
        every_release("m2", MODELOPT, "bf16", "mxfp8"),
        ("m2", COMPRESSED_TENSORS, "bf16", "bf16"),
        every_release("m2", COMPRESSED_TENSORS, "fp4", "mxfp8"),
        every_release("m3", MODELOPT, "bf16", "bf16"),
        every_release("m3", MODELOPT, "fp4", "mxfp8"),
        every_release("m3", COMPRESSED_TENSORS, "fp4", "bf16"),
        ("m3", COMPRESSED_TENSORS, "bf16", "mxfp8"),
        every_release("granite", MODELOPT, "fp4", "bf16"),
        ("granite", MODELOPT, "bf16", "mxfp8"),
        ("granite", COMPRESSED_TENSORS, "bf16", "bf16"),
        ("granite", COMPRESSED_TENSORS, "fp4", "mxfp8"),
    ],
)
def test_nvfp4_is_served_as_declared(trained, tmp_path, family, dialect, activations, dense_format):
    flags = ["--dialect", dialect, "--activations", activations, "--dense-format", dense_format]
    flags += ["--calib", runs.windows_file(tmp_path)] if activations == "fp4" else []
    export, suffix = exported(trained(family), tmp_path, "nvfp4", *flags), INPUT_SCALE[dialect]

    def score_and_look_inside(llm):
        return engine.logprobs_from(llm, PROMPT), llm.apply_model(lambda model: loaded_experts(model, suffix))[0]

    found, layers = engine.with_vllm(score_and_look_inside, export, plugin=False)

    assert_matches(found, reference.logprobs(decoded_twin(trained(family), export)))
    assert has_fp8_linears(export) == (dense_format == "mxfp8")
    assert [experts.rounds_activations for experts in layers.values()] == [activations == "fp4"] * 2
    for layer, experts in layers.items() if activations == "fp4" else ():
        assert torch.equal(experts.input_scales, stored_input_scales(tiny.read(export), layer, suffix))
        steps = experts.input_scales if dialect == MODELOPT else 1 / experts.input_scales
        assert steps.min() > 0
        # The fastest kernels clip all of a layer's experts where its largest scale says.
        limits = LARGEST_NVFP4 * torch.stack([steps[:, :2].max(), steps[:, 2].max()])
        assert all(0.8 < headroom < 4 for headroom in limits / experts.largest_inputs)


@pytest.mark.parametrize(
    ("family", "activations", "dense_format"),
    [every_release("m2", "bf16", "bf16"), every_release("m3", "fp4", "mxfp8"), ("granite", "bf16", "mxfp8")],
)
def test_mxfp4_is_served(trained, tmp_path, family, activations, dense_format):
    export = exported(trained(family), tmp_path, "mxfp4", "--activations", activations, "--dense-format", dense_format)

    assert has_fp8_linears(export) == (dense_format == "mxfp8")
    assert_matches(engine.stock_logprobs(export, PROMPT), reference.logprobs(decoded_twin(trained(family), export)))


def test_text_only_m3_keeps_its_per_module_entries(trained, tmp_path):
    export = exported(trained("m3"), tmp_path, "nvfp4", "--dense-format", "mxfp8", "--text-only")

    found = engine.stock_logprobs(export, PROMPT, language_model_only=False)
    assert_matches(found, reference.logprobs(decoded_twin(trained("m3"), export)))


def test_global_scale_that_gate_and_up_do_not_share_is_noticed(trained, tmp_path):
    export = exported(trained("m2"), tmp_path, "nvfp4")
    tensors = tiny.read(export)
    for expert in range(8):
        tensors[f"model.layers.1.block_sparse_moe.experts.{expert}.w3.weight_scale_2"] *= 1.25
    tiny.save(export, tensors)

    errors = engine.stock_logprobs(export, PROMPT) - reference.logprobs(decoded_twin(trained("m2"), export))
    assert errors.abs().max() > 100 * TOLERANCE
