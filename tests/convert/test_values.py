"""Scales, sizes, zero points and per-module rules: `verify` is right both ways, and conversions keep settings."""

import json

import pytest
import torch

from m3q.formats import bitstream, gptq
from m3q.formats.integer import round_to_nearest
from m3q.formats.table import INT
from m3q.models.model import Model
from m3q.models.roles import DOWN, Kind, Role
from tests import runs, tiny
from tests.runs import convert, verify

ATTENTION = "model.layers.1.self_attn"
EXPERT = "model.layers.1.block_sparse_moe.experts.3.w2"
RTN = "--effort", "rtn"
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


def linears(tensors):
    return [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight") or ".experts." in name]


def declaring(**section):
    return lambda config: config.update(quantization_config=section)


def as_gptq(source, folder, attention_bits=4, less=1, **settings):
    def pack(tensors):
        for module in linears(tensors):
            weight, scheme = tensors.pop(f"{module}.weight"), INT.scheme(attention_bits if "attn" in module else 4, 128)
            parts = INT.encode(round_to_nearest(weight, scheme))
            parts["qzeros"] = gptq.symmetric_zeros(weight.shape, scheme, less=less)
            tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in parts.items()}

    section = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False} | settings
    return runs.edited(source, folder, pack, declaring(**section))


def as_block_fp8(source, folder):
    def pack(tensors):
        for module in linears(tensors):
            scale = (weight := tensors[f"{module}.weight"].float()).abs().max() / 448
            tensors[f"{module}.weight"] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[f"{module}.weight_scale_inv"] = scale.reshape(1, 1)

    section = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return runs.edited(source, folder, pack, declaring(**section))


@pytest.fixture(scope="module")
def formats(made, tmp_path_factory):
    """A tiny M2 in each format."""
    root, source = tmp_path_factory.mktemp("formats"), made("m2", None)
    calibrated = *RTN, "--calib", runs.windows_file(root), "--samples", 4
    return {
        "bf16": source,
        "gptq": as_gptq(source, root / "gptq"),
        "packed": made("m2", "by layer, dense 8", "vllm-native"),
        "fp8": as_block_fp8(source, root / "fp8"),
        "modelopt": made("m2", None, "nvfp4", *RTN, "--dense-format", "mxfp8"),
        "w4a4": convert(source, root / "w4a4", "nvfp4", *calibrated).folder,
        "nvfp4": convert(source, root / "nvfp4", "nvfp4", *calibrated, "--dialect", "compressed-tensors").folder,
        "mxfp4": convert(source, root / "mxfp4", "mxfp4", *RTN, "--activations", "fp4").folder,
    }


def section_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def problems(folder):
    return "\n".join(verify(folder, status=1)["problems"])


def decoded(folder):
    return Model.open(folder).weight(Role(Kind.EXPERT, DOWN, 1, 3))


def test_gptq_that_stores_the_zero_point_itself_is_read_right(formats, tmp_path):
    unshifted = as_gptq(formats["bf16"], tmp_path / "unshifted", less=0, checkpoint_format="gptq")
    assert "one step off" in problems(unshifted)
    assert torch.equal(decoded(unshifted), decoded(formats["gptq"]))
    for target in ("bf16", "vllm-native"):
        found = decoded(convert(unshifted, tmp_path / target, target).folder)
        assert torch.equal(found, decoded(formats["gptq"]).to(found.dtype))


def test_zero_points_are_mended_where_the_output_is_gptq_again(made, tmp_path):
    def unshift(tensors):
        bits = runs.bits_of(tensors, EXPERT)
        tensors[f"{EXPERT}.qzeros"] = bitstream.pack(bitstream.unpack(tensors[f"{EXPERT}.qzeros"], bits) + 1, bits)

    output = convert(runs.edited(made("m2", "mixed"), tmp_path / "in", unshift), tmp_path / "out").folder
    assert torch.equal(tiny.read(output)[f"{EXPERT}.qzeros"], tiny.read(made("m2", "mixed"))[f"{EXPERT}.qzeros"])


@pytest.mark.parametrize(("less", "sym", "refusal"), [(1, False, None), (0, False, "one step"), (1, True, "sym: true")])
def test_asymmetric_zero_points_are_read_only_if_they_are_version_1(formats, tmp_path, less, sym, refusal):
    weight = tiny.read(formats["bf16"])[f"{EXPERT}.weight"].float()
    scales = (weight.amax(1) - weight.amin(1)) / 15
    zeros = (-weight.amin(1) / scales).round()

    def repack(tensors):
        codes = (weight / scales[:, None] + zeros[:, None]).round().clamp(0, 15)
        tensors[f"{EXPERT}.qweight"] = bitstream.pack(codes.byte(), 4).T
        tensors[f"{EXPERT}.qzeros"] = bitstream.pack((zeros[None] - less).byte(), 4)
        tensors[f"{EXPERT}.scales"] = scales[None].half()

    source = runs.edited(formats["gptq"], tmp_path / "in", repack, lambda c: c["quantization_config"].update(sym=sym))
    run = convert(source, tmp_path / "out", "bf16", status=2 if refusal else 0)
    if refusal:
        assert EXPERT in run.stderr and refusal in run.stderr
    else:
        assert (decoded(run.folder) - weight).norm() < 0.15 * weight.norm()


@pytest.mark.parametrize(
    ("bits", "dynamic", "problem"),
    [
        (8, {"+:.*self_attn.*": {"bits": 8}}, None),
        (8, {r".*\.(qkv|o)_proj": {"bits": 8}, "-:.*self_attn.*": {}, "-:.*lm_head": {}}, None),
        (4, {"-:self_attn": {}}, None),  # a pattern must match from the start
        (4, {"-:.*self_attn.*": {}}, "leaves it out"),
        (4, {"+:.*self_attn.*": {"bits": 8}}, "makes it GPTQ, 8 bits"),
        (8, {r"+:.*\.[qkvo]_proj": {"bits": 8}}, "makes it GPTQ, 4 bits"),  # vLLM asks about qkv_proj
        (4, {r"-:.*mlp\.experts": {}}, "experts.0.w1"),
        (3, {"+:.*self_attn.*": {"bits": 3}}, "only at 4 and 8"),
    ],
)
def test_gptq_rules_are_read_as_vllm_reads_them(formats, tmp_path, bits, dynamic, problem):
    folder = as_gptq(formats["bf16"], tmp_path / "in", bits, dynamic=dynamic)
    assert problem in problems(folder) if problem else verify(folder)["ok"]


def setting(name, value):
    def change(tensors):
        tensors.setdefault(name, torch.ones(()))
        tensors[name] = torch.full(tensors[name].shape, value).to(tensors[name].dtype)

    return change


def first(name, value):
    return lambda tensors: tensors[name].view(-1)[:1].copy_(torch.tensor([value]))


def times(name, factor):
    return lambda tensors: tensors[name].mul_(factor)


def inverted(name):
    return lambda tensors: tensors[name].reciprocal_()


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("modelopt", setting(f"{ATTENTION}.k_proj.k_scale", 0), "k_scale must be positive"),
        ("fp8", setting(f"{ATTENTION}.v_scale", -1), "v_scale must be positive"),
        ("fp8", setting(f"{ATTENTION}.v_scale", 0.1), "has no k_scale"),
        ("packed", setting(f"{ATTENTION}.q_scale", torch.nan), "q_scale holds NaN"),
        ("fp8", setting(f"{ATTENTION}.prob_output_scale", 1e30), "prob_output_scale is outside"),
        ("fp8", lambda t: t.update({f"{ATTENTION}.k_scale": torch.ones(2)}), "calls for one float"),
        ("w4a4", setting(f"{EXPERT}.input_scale", 0), "input_scale must be positive"),
        ("w4a4", inverted(f"{EXPERT}.input_scale"), "input_scale is outside"),
        ("nvfp4", inverted(f"{EXPERT}.input_global_scale"), "input_global_scale is outside"),
        ("nvfp4", setting(f"{EXPERT}.weight_global_scale", 1e-42), "weight_global_scale is outside"),
        ("nvfp4", first(f"{EXPERT}.weight_scale", -1), "weight_scale must be positive"),
        ("nvfp4", setting(f"{EXPERT}.weight_scale", 2**-8), "Marlin reads as zero"),
        ("fp8", first(f"{EXPERT}.weight_scale_inv", -1e-3), "must be positive"),
        ("gptq", first(f"{EXPERT}.scales", 60000), "gives weights above"),
        ("packed", first(f"{EXPERT}.weight_scale", 0), "for weights that are not zero"),
        ("mxfp4", first(f"{EXPERT}.weight_scale", 254), "gives weights above"),
        ("modelopt", first(f"{ATTENTION}.o_proj.weight_scale", 255), "holds NaN"),
    ],
)
def test_scale_that_its_kernel_cannot_use_is_a_problem(formats, tmp_path, name, change, problem):
    assert problem in problems(runs.edited(formats[name], tmp_path / "in", change))


def without_fp8_scales(tensors):
    weight = tensors[f"{EXPERT}.weight"].float()
    tensors[f"{EXPERT}.weight"] = (weight * 448 / weight.abs().max()).to(torch.float8_e4m3fn).bfloat16()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("bf16", without_fp8_scales),
        ("bf16", times(f"{EXPERT}.weight", 200)),
        ("bf16", lambda t: [t[name].mul_(3e-4) for name in t if ".experts." in name]),  # scaled twice
        ("fp8", setting(f"{EXPERT}.weight_scale_inv", 1)),
        ("gptq", setting(f"{EXPERT}.scales", 1)),
        ("packed", times(f"{EXPERT}.weight_scale", 1000)),
        ("modelopt", inverted(f"{EXPERT}.weight_scale_2")),
        ("modelopt", setting(f"{ATTENTION}.o_proj.weight_scale", 127)),
        ("nvfp4", setting(f"{EXPERT}.weight_global_scale", 1)),
        ("mxfp4", setting(f"{EXPERT}.weight_scale", 127)),
    ],
)
def test_absurd_weights_fail_in_every_format(formats, tmp_path, name, change):
    assert "absurd size" in problems(runs.edited(formats[name], tmp_path / "in", change))


def test_every_command_refuses_one_absurd_expert_before_its_work(formats, tmp_path):
    source, output = runs.edited(formats["bf16"], tmp_path / "in", without_fp8_scales), tmp_path / "out"
    said = [
        runs.quantize(source, output, status=2).stderr,
        convert(source, output, status=2).stderr,
        convert(source, output, "mxfp4", *RTN, status=2).stderr,
        str(runs.evaluate(source, output, "kl", "--text", runs.windows_file(tmp_path), status=2)),
    ]
    assert all(f"{EXPERT} has weights of an absurd size" in text and "Measuring" not in text for text in said)
    assert not list(output.rglob("*.safetensors"))


def test_absurd_expert_inside_a_stack_is_named(editable):
    source = editable("granite", lambda t: t["model.layers.1.block_sparse_moe.input_linear.weight"][5, 128:].mul_(4e3))
    assert "input_linear (expert 5)" in problems(source)


def test_outliers_and_dead_weights_of_real_models_pass(formats, tmp_path):
    def roughen(tensors):
        tensors[f"{EXPERT}.weight"][64] *= 1000
        tensors[f"{EXPERT}.weight"][:, 7] *= 100
        tensors[f"{ATTENTION}.o_proj.weight"][0, 0] = 448
        tensors["model.norm.weight"] *= 300
        tensors[f"{EXPERT}.weight".replace("3", "4")] *= 1e-12
        tensors[f"{EXPERT}.weight".replace("3", "5")].zero_()

    source = runs.edited(formats["bf16"], tmp_path / "in", roughen)
    verify(source)
    verify(convert(source, tmp_path / "out", "nvfp4", *RTN).folder)


def test_zero_scale_of_a_group_of_zeros_passes(formats, tmp_path):
    def empty_row(tensors):
        tensors[f"{EXPERT}.qweight"][:, 0] = bitstream.pack(torch.full((128,), 8, dtype=torch.uint8), 4)
        tensors[f"{EXPERT}.scales"][0, 0] = 0

    verify(runs.edited(formats["gptq"], tmp_path / "in", empty_row))


def with_cache_scales(tensors):
    for name in [name for name in tensors if name.endswith((".k_scale", ".v_scale"))]:
        del tensors[name]
    tensors |= {f"{ATTENTION}.{part}_scale": torch.tensor(0.02) for part in "qkv"}


def renamed(tensors):
    """To transformers' names, so that the section has to be written anew."""
    with_cache_scales(tensors)
    tensors |= {name.replace("block_sparse_moe", "mlp"): tensors.pop(name) for name in list(tensors)}


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_settings_in_modelopts_own_file_survive(formats, tmp_path, is_rewritten):
    source = runs.edited(formats["w4a4"], tmp_path / "in", with_cache_scales, lambda c: c.pop("quantization_config"))
    described = json.loads((source / "hf_quant_config.json").read_text())
    described["quantization"] |= {"kv_cache_quant_algo": "FP8", "quant_algo": "W4A16_NVFP4"}
    described["quantization"]["exclude_modules"] += ["model.layers.9.gone"] * is_rewritten
    (source / "hf_quant_config.json").write_text(json.dumps(described))
    run = convert(source, tmp_path / "out")
    for found in (run.json("hf_quant_config.json"), section_of(run.folder)):
        settings = found.get("quantization", found)
        assert (settings["kv_cache_quant_algo"], settings["quant_algo"]) == ("FP8", "W4A16_NVFP4")
    assert tiny.read(run.folder).keys() == tiny.read(source).keys()


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_rewritten_compressed_tensors_section_keeps_its_settings(formats, tmp_path, name):
    def declare(config):
        config["quantization_config"] |= {"kv_cache_scheme": FP8_CACHE, "transform_config": {}}
        config["quantization_config"]["config_groups"]["group_0"]["targets"] = [r"re:.*\.w[123]$", "model.layers.9"]

    output = convert(runs.edited(formats[name], tmp_path / "in", renamed, declare), tmp_path / "out").folder
    assert section_of(output) == section_of(formats[name]) | {"kv_cache_scheme": FP8_CACHE, "transform_config": {}}


def test_flash_keeps_its_scale_for_each_token_when_the_tower_is_dropped(made, tmp_path):
    flags = *RTN, "--calib", runs.windows_file(tmp_path), "--samples", 4, "--dense-format", "mxfp8"
    fp4 = convert(made("m3", None), tmp_path / "fp4", "nvfp4", *flags, "--dialect", "compressed-tensors").folder
    settings = {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized"}
    ignored = ["lm_head", "language_model.model.layers.1.block_sparse_moe.gate"]
    flash = runs.edited(fp4, tmp_path / "flash", config=declaring(**settings, ignored_layers=ignored))
    section = section_of(convert(flash, tmp_path / "out", "vllm-native", "--text-only").folder)
    assert settings.items() <= section.items() and "model.layers.1.block_sparse_moe.gate" in section["ignored_layers"]


@pytest.mark.parametrize("name", ["gptq", "bf16"])
def test_cache_scheme_and_scales_survive_a_change_of_dialect(formats, tmp_path, name):
    def declare(config):
        config.setdefault("quantization_config", {"quant_method": "compressed-tensors"})["kv_cache_scheme"] = FP8_CACHE

    output = convert(runs.edited(formats[name], tmp_path / "in", with_cache_scales, declare), tmp_path / "out").folder
    assert section_of(output)["kv_cache_scheme"] == FP8_CACHE
    assert {f"{ATTENTION}.{part}_scale" for part in "qkv"} <= tiny.read(output).keys()
