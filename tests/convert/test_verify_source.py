"""`verify --source` passes whatever m3q wrote and any other spelling of a config, and fails real differences."""

import json

import pytest
import torch
from transformers import AutoConfig

from m3q.convert.verify.findings import Findings
from m3q.convert.verify.source_config import compare_configs
from m3q.models.families.table import family_of
from tests import runs, tiny

EXPERT = "model.layers.1.block_sparse_moe.experts"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def with_outliers(tensors):
    """Experts 4 and 5 are seldom chosen."""
    for number, gain in ((4, 17), (5, 50)):
        gate, up, down = (tensors[f"{EXPERT}.{number}.{part}.weight"] for part in ("w1", "w3", "w2"))
        gate[7] *= gain
        up[7] *= gain
        down[11, 7] = 30 * down.abs().max()
    tensors["model.layers.1.self_attn.o_proj.weight"][5] *= 40


@pytest.mark.parametrize("making", [(2, "standard"), (4, "fast"), ("nvfp4", "fast")], ids=str)
def test_tuned_outliers_pass_and_damage_to_them_does_not(editable, tmp_path, making):
    (target, effort), source, output = making, editable("m2", with_outliers), tmp_path / "out"
    if target == "nvfp4":
        runs.convert(source, output, target, "--effort", effort, "--calib", runs.windows_file(tmp_path))
    else:
        runs.quantize(source, output, "--bits", target, "--mix", "layer", "--dense-bits", 4, "--effort", effort)
    runs.verify(output, "--source", source)

    def damage(tensors):
        tensors[f"{EXPERT}.4.w2.{'weight_scale_2' if target == 'nvfp4' else 'scales'}"] *= 2
        for name in [name for name in tensors if name.startswith(f"{EXPERT}.5.w")]:
            other = name.replace("experts.5", "experts.6")
            tensors[name], tensors[other] = tensors[other], tensors[name]

    problems = runs.verify(runs.edited(output, tmp_path / "damaged", damage), "--source", source, status=1)["problems"]
    wanted = {f"{EXPERT}.4.w2", *(f"{EXPERT}.{number}.w{part}" for number in (5, 6) for part in (1, 2, 3))}
    assert {problem.split()[0] for problem in problems} == wanted


def test_the_same_outliers_fail_if_the_tuner_is_not_held_to_the_tolerance(editable, tmp_path, monkeypatch):
    monkeypatch.setattr("m3q.quantize.experts.strays", lambda *_: False)
    source, flags = editable("m2", with_outliers), ("--bits", 4, "--mix", "layer", "--effort", "fast")
    output = runs.quantize(source, tmp_path / "out", *flags).folder
    assert "differs from the source's" in runs.verify(output, "--source", source, status=1)["problems"][0]


def test_plain_rounding_passes_with_an_outlier_in_every_group(editable, tmp_path):
    def flatten_beside_a_peak(tensors):
        weight = tensors[f"{EXPERT}.4.w1.weight"]
        weight.copy_(0.01 * weight.sign())
        weight[:, 9] = 0.17  # the others are just short of half a step

    source = editable("m2", flatten_beside_a_peak)
    flags = "--bits", 4, "--mix", "layer", "--effort", "rtn"
    output = runs.quantize(source, tmp_path / "out", *flags, calibrated=False).folder
    found, wanted = (
        tensors[f"{EXPERT}.4.w1.weight"] for tensors in (runs.decoded_by_auto_round(output), tiny.read(source))
    )
    assert torch.dist(found, wanted.float()) ** 2 > 0.25 * wanted.float().square().sum()
    runs.verify(output, "--source", source)


def config_of(family, changes=None):
    """With each dotted path set, or removed if its value is `...`."""
    config = json.loads(json.dumps(getattr(tiny, f"{family}_config")()))
    for path, value in (changes or {}).items():
        *parents, key = path.split(".")
        place = config
        for parent in parents:
            place = place[parent]
        place.pop(key) if value is ... else place.update({key: value})
    return config


def compared(config, source, has_tower=True):
    findings = Findings()
    compare_configs(family_of(config), config, source, has_tower, findings)
    return findings


@pytest.mark.parametrize(
    ("family", "path", "value", "named"),
    [
        ("m2", "rope_scaling", YARN, "rope_type"),
        ("m2", "rope_parameters", {"rope_theta": 1e4}, "rope_theta"),
        ("m2", "rotary_dim", ..., "partial_rotary_factor"),
        ("m2", "sliding_window", 128, None),
        ("m2", "is_causal", False, None),
        ("m2", "tie_word_embeddings", True, None),
        ("m2", "use_qk_norm", False, None),
        ("m2", "num_experts_per_tok", ..., None),
        ("m3", "text_config.rope_parameters", {"type": "linear", "factor": 2}, "rope_type"),
        ("m3", "text_config.sparse_attention_config.use_sparse_attention", False, None),
        ("m3", "text_config.sparse_attention_config.sparse_score_type", "mean", None),
        ("m3", "text_config.sparse_attention_config.sparse_init_block", 1, None),
        ("m3", "text_config.sparse_attention_config.sparse_disable_index_value", [0, 0, 1], None),
        ("m3", "text_config.attention_output_gate", True, None),
        ("m3", "vision_config.hidden_act", "relu", None),
        ("m3", "vision_config.num_attention_heads", 4, None),
        ("m3", "vision_config.rope_theta", 100.0, None),
        ("m3", "projector_hidden_act", "silu", None),
        ("m3", "image_token_index", 280, None),
        ("granite", "attention_multiplier", ..., None),
        ("granite", "rope_theta", 1.5e6, None),
        ("qwen3", "norm_topk_prob", ..., None),
        ("qwen3", "rope_theta", ..., None),
        ("qwen3", "dual_chunk_attention_config", {"chunk_size": 64}, None),
        ("glm4", "topk_group", 4, None),
        ("glm4", "partial_rotary_factor", 1.0, None),
    ],
)
def test_change_in_the_arithmetic_is_a_problem_on_either_side(family, path, value, named):
    pair = config_of(family, {path: value}), config_of(family)
    for config, source in (pair, pair[::-1]):
        assert (named or path.rpartition(".")[2]) in "".join(compared(config, source).problems)


@pytest.mark.parametrize(
    "change", [{"factor": 2.0}, {"attention_factor": 1.0}, {"original_max_position_embeddings": 512}]
)
def test_change_inside_rope_scaling_is_a_problem(change):
    config, source = (config_of("m2", {"rope_scaling": rope}) for rope in (YARN | change, YARN))
    assert next(iter(change)) in compared(config, source).problems[0]


@pytest.mark.parametrize("family", ["m2", "m3", "granite", "qwen3", "glm4"])
@pytest.mark.parametrize("only_changes", [True, False])
def test_config_saved_again_by_transformers_is_the_same(family, only_changes):
    source = config_of(family)
    resaved = json.loads(AutoConfig.for_model(**config_of(family)).to_json_string(use_diff=only_changes))
    assert compared(resaved, source) == compared(source, resaved) == Findings()


def test_other_spellings_are_the_same():
    source = config_of("m2", {"rope_scaling": YARN})
    legacy = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024, "beta_fast": 32, "rope_theta": 5e6}
    spellings = {"rope_theta": ..., "rope_parameters": legacy, "hidden_act": "swish", "rms_norm_eps": ...}
    spellings |= {"dtype": "float16", "transformers_version": "9", "_name_or_path": "a", "use_cache": False}
    spellings |= {"sliding_window": None, "attention_bias": False, "attention_dropout": 0.1, "eos_token_id": [257]}
    assert compared(config_of("m2", spellings), source) == Findings()


def test_vision_config_does_not_count_without_a_tower():
    assert compared(config_of("m3", {"vision_config": ...}), config_of("m3"), has_tower=False) == Findings()


def test_context_and_unknown_keys_are_warnings():
    findings = compared(config_of("m2", {"max_position_embeddings": 2048, "made_by": "me"}), config_of("m2"))
    assert not findings.problems and len(findings.warnings) == 2


def test_command_reports_a_field_that_the_source_lacks(editable, trained):
    changed = editable("m2", rope_scaling=YARN)
    assert "'yarn'" in "".join(runs.verify(changed, "--source", trained("m2"), status=1)["problems"])
