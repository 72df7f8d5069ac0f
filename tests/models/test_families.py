"""Each family through every command, and the settings of Qwen3-MoE and GLM-4 MoE against transformers."""

import json
import math
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from m3q.errors import InputError
from m3q.models.families.table import family_of
from m3q.models.model import Model
from m3q.models.ragged import RaggedModel, Run
from tests import runs, tiny
from tests.families import FAMILIES
from tests.models.test_ragged import logits as ragged_logits
from tests.models.test_stream import CPU, streamed_logits

# tests/quantize and tests/convert already take those three through the commands, in more detail.
OTHER_FAMILIES = [family for family in FAMILIES if family not in ("m2", "m3", "granite")]
# The dimensions of two releases.
QWEN3_30B = tiny.qwen3_config(
    **{"hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768, "num_hidden_layers": 48},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936},
    **{"num_experts": 128, "num_experts_per_tok": 8, "mlp_only_layers": [], "max_position_embeddings": 40960},
)
GLM_AIR = tiny.glm4_config(
    **{"hidden_size": 4096, "intermediate_size": 10944, "moe_intermediate_size": 1408, "num_hidden_layers": 46},
    **{"num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151552},
    **{"n_routed_experts": 128, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1, "use_qk_norm": False},
)


def draft_tensors(folder):
    """The names in the layer after the last, which transformers does not load."""
    layers = Model.open(folder).architecture.layers
    return {name for name in tiny.read(folder) if f".layers.{layers}." in name}


def assert_runs_as_in_transformers(folder):
    windows = tiny.windows(2, 48, seed=1)
    expected = tiny.load(folder)(input_ids=windows).logits
    torch.testing.assert_close(streamed_logits(folder, windows), expected, atol=1e-4, rtol=1e-4)
    ragged = RaggedModel(Model.open(folder), CPU, torch.float32)
    found = torch.stack(ragged_logits(ragged, [Run(window) for window in windows.tolist()]))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        tiny.qwen3_config(mlp_only_layers=[], decoder_sparse_step=2, norm_topk_prob=False),
        tiny.glm4_config(
            attention_bias=False,
            use_qk_norm=False,
            n_shared_experts=2,
            first_k_dense_replace=0,
            n_group=1,
            topk_group=1,
        ),
    ],
    ids=["qwen3", "glm4"],
)
def test_other_settings_run_as_in_transformers_before_and_after_conversion(tmp_path, config):
    source = tiny.build(tmp_path / "source", config, steps=0)
    assert_runs_as_in_transformers(source)
    output = runs.convert(source, tmp_path / "out", "bf16").folder
    assert torch.equal(runs.logits(output, 2), runs.logits(source, 2))
    assert not runs.verify(output, "--source", source)["warnings"]


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_transformers_stacked_experts_and_config_convert_back_to_the_official_ones(trained, family, tmp_path):
    resaved = shutil.copytree(trained(family), tmp_path / "resaved", ignore=shutil.ignore_patterns("model*"))
    tiny.load(trained(family)).save_pretrained(resaved, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in tiny.read(resaved))
    output = runs.convert(resaved, tmp_path / "out").folder
    draft = draft_tensors(trained(family))
    official = {name: tensor for name, tensor in tiny.read(trained(family)).items() if name not in draft}
    torch.testing.assert_close(tiny.read(output), official, atol=0, rtol=0, check_dtype=False)


@pytest.mark.parametrize(("config", "billions"), [(QWEN3_30B, 30.5), (GLM_AIR, 106.9)], ids=["qwen3", "glm4"])
def test_published_config_has_transformers_shapes_and_a_plan(tmp_path, config, billions):
    with torch.device("meta"):
        state = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).state_dict()
    family = family_of(config)
    shapes = {family.tensor_name(role): shape for role, shape in family.architecture(config).shapes().items()}
    assert shapes == {name: tensor.shape for name, tensor in tiny.official(state, config["model_type"]).items()}
    assert sum(map(math.prod, shapes.values())) / 1e9 == pytest.approx(billions, abs=0.05)

    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = json.loads(runs.command("plan", tmp_path, "--bits", 3.2, "--json").stdout)
    assert 3.2 < 8 * plan["total_bytes"] / (billions * 1e9) < 4.2


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_tuning_beats_plain_rounding_by_eval(made, family, tmp_path):
    source = made(family, None)
    tuned = runs.quantize(source, tmp_path / "tuned").folder
    runs.verify(tuned, "--source", source)
    (text := tmp_path / "text.txt").write_text(tiny.TRAINING_TEXT[:600])
    flags = "--reference", source, "--text", text, "--seq-len", 48
    by_tuning, by_rounding = (
        runs.evaluate(folder, tmp_path / f"report-{folder.name}", "kl", *flags)["results"]["kl"]["candidate"]
        for folder in (tuned, made(family, "mixed"))
    )
    assert 0 < by_tuning < by_rounding


@pytest.mark.parametrize("family", OTHER_FAMILIES)
@pytest.mark.parametrize(
    "making",
    [
        ("mixed", "vllm-native"),
        ("by layer, dense 8", "vllm-native"),
        ("mixed", "bf16"),
        (None, "nvfp4", "--effort", "rtn", "--dense-format", "mxfp8"),
        (None, "mxfp4", "--effort", "rtn"),
    ],
    ids=lambda making: f"{making[0]}-{making[1]}",
)
def test_every_target_verifies_and_keeps_biases_and_draft_layers(made, family, making):
    source, output = made(family, None), made(family, *making)
    assert not runs.verify(output, "--source", source)["warnings"]
    found, draft = tiny.read(output), draft_tensors(source)
    for name, tensor in tiny.read(source).items():
        if name.endswith("bias") or name in draft:
            assert torch.equal(found[name], tensor), name


def test_qwen3_router_that_the_config_reaches_is_named(made, tmp_path):
    def forget_routers(config):
        section = config["quantization_config"]
        section["ignore"] = [name for name in section["ignore"] if not name.endswith("mlp.gate")]

    damaged = runs.edited(made("qwen3", None, "nvfp4", "--effort", "rtn"), tmp_path / "damaged", config=forget_routers)
    assert "mlp.gate" in runs.verify(damaged, status=1)["problems"][0]


def test_block_fp8_release_is_a_source(editable, tmp_path):
    def to_fp8(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            blocks = tensors[name].float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
            scales = (blocks.abs().amax((1, 3), keepdim=True) / 440).bfloat16()
            tensors[name] = (blocks / scales).view_as(tensors[name]).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0]

    section = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    section["modules_to_not_convert"] = ["lm_head", "model.layers.0.mlp.gate", "model.layers.2.mlp.gate"]
    source = editable("qwen3", to_fp8, quantization_config=section)
    runs.verify(source)
    output = runs.quantize(source, tmp_path / "out", "--effort", "rtn", calibrated=False).folder
    runs.verify(output, "--source", source)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (tiny.qwen3_config(num_experts=10**9), "up to 1024 for num_experts"),
        (tiny.qwen3_config(num_experts_per_tok=9), "num_experts_per_tok 9, but num_experts 8"),
        (tiny.qwen3_config(num_local_experts=4), "num_experts 8, but num_local_experts 4"),
        (tiny.qwen3_config(mlp_only_layers=[0, 1, 2]), "no layer any experts"),
        (tiny.qwen3_config(mlp_only_layers=1), "a list for mlp_only_layers"),
        (tiny.qwen3_config(use_sliding_window=True), "use_sliding_window"),
        (tiny.qwen3_config(attention_bias=True), "attention_bias"),
        (tiny.glm4_config(n_routed_experts=1024, num_hidden_layers=512), r"\(n_routed_experts\), more than"),
        (tiny.glm4_config(n_group=3), "n_group 3"),
        (tiny.glm4_config(topk_group=5), "topk_group 5, but n_group 4"),
        (tiny.glm4_config(num_nextn_predict_layers=-1), "num_nextn_predict_layers"),
    ],
)
def test_limits_apply_under_each_familys_own_keys(config, message):
    with pytest.raises(InputError, match=message):
        family_of(config).architecture(config)


def test_layer_past_the_last_is_a_draft_only_if_the_config_says_so(editable):
    with pytest.raises(InputError, match=r"layers\.3\..* has no place"):
        Model.open(editable("glm4", num_nextn_predict_layers=0))
