"""What other tools publish is read by every command, and served or refused by its name."""

import json
from functools import cache

import pytest
import torch

from m3q.formats import bitstream
from m3q.formats.gptq import AsymmetricGptq
from m3q.models.model import Model
from m3q.models.roles import DOWN, Kind, Role
from tests import runs, tiny
from tests.convert import exports
from tests.convert.exports import (
    AUTO_ROUND,
    AWQ,
    BY_ROW,
    GPTQ,
    MXFP4,
    PLAIN_AUTO_ROUND,
    assert_decodes,
    by_auto_round,
    by_compressed_tensors,
)
from tests.runs import convert, verify

EXPERT = "model.layers.0.block_sparse_moe.experts.3.w2"
CT = "compressed-tensors"
STATIC_INT8 = {"num_bits": 8, "type": "int", "strategy": "tensor", "dynamic": False}


def quark(preset, weight):
    def write(source, folder):
        packed = by_compressed_tensors(source, folder.with_name("packed"), preset)
        return exports.as_quark(packed, folder, weight, weight | {"is_dynamic": True})

    return write


def auto_round(packing, **settings):
    return lambda source, folder: by_auto_round(source, folder, packing, **settings)


def preset(name, **changes):
    return lambda source, folder: by_compressed_tensors(source, folder, name, **changes)


# How it is written, its name in `inspect`, and the `quant_method` that vLLM is given: None if it has no kernel.
CASES = {
    "awq": (auto_round("awq", **AWQ), "AWQ", "awq"),
    "awq in auto-round": (auto_round("awq", **AUTO_ROUND, packing_format="auto_round:auto_awq"), "AWQ", "auto-round"),
    "gptq v1": (auto_round("v1", **GPTQ), "asymmetric GPTQ", CT),
    "gptq v2": (auto_round("v2", **GPTQ, bits=3, checkpoint_format="gptq_v2"), "asymmetric GPTQ", CT),
    "v2 by row": (auto_round("v2", **PLAIN_AUTO_ROUND, group_size=-1), "GPTQ", CT),
    "W4A16_ASYM": (preset("W4A16_ASYM"), "asymmetric pack-quantized", CT),
    "W7A16 by row": (preset("W7A16", strategy="channel", group_size=None), "pack-quantized", None),
    "W8A16 by row": (preset("W8A16", strategy="channel", group_size=None), "pack-quantized", CT),
    "W8A8": (preset("W8A8"), "int-quantized", CT),
    "W8A8 static": (preset("W8A8", inputs=STATIC_INT8), "int-quantized", None),
    "W4AFP8": (preset("W4AFP8"), "int-quantized", None),
    "FP8": (preset("FP8"), "FP8", CT),
    "FP8_DYNAMIC": (preset("FP8_DYNAMIC"), "FP8", CT),
    "FP8_BLOCK": (preset("FP8_BLOCK", block_structure=[64, 128]), "FP8", CT),
    "quark mxfp4": (quark("MXFP4", MXFP4), "MXFP4 (Quark)", "quark"),
    "quark fp8": (quark("FP8_DYNAMIC", BY_ROW), "FP8", "quark"),
}
REPACKED = ("gptq v1", "gptq v2", "v2 by row")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return exports.small_source(tmp_path_factory.mktemp("small") / "source")


@pytest.fixture(scope="module")
def export(source, tmp_path_factory):
    return cache(lambda case: CASES[case][0](source, tmp_path_factory.mktemp("export") / "out"))


def section_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def declaring(**changes):
    return lambda config: config["quantization_config"].update(changes)


@pytest.mark.parametrize("case", CASES)
def test_export_is_decoded_checked_and_passed_to_vllm_with_its_values(export, source, tmp_path, case):
    (folder, weights), (_, name, method) = export(case), CASES[case]
    found = json.loads(runs.command("inspect", folder, "--json").stdout)
    assert (found["formats_by_role"]["expert"], found["problem_count"]) == ([name], 0)
    assert_decodes(folder, weights)

    is_served = method and case not in REPACKED
    problems = verify(folder, "--source", source, status=0 if is_served else 1)["problems"]
    assert all(f"--target {'vllm-native' if method else 'bf16'}" in problem for problem in problems)
    run = convert(folder, tmp_path / "native", status=0 if method else 2)
    if method:
        assert section_of(run.folder)["quant_method"] == method
        assert_decodes(run.folder, weights)
    if is_served:
        assert section_of(run.folder) == section_of(folder)
    else:
        assert_decodes(convert(folder, tmp_path / "bf16", "bf16").folder, weights)


@pytest.mark.parametrize("case", ["awq", "quark mxfp4", "quark fp8", "FP8", "FP8_BLOCK"])
def test_section_that_vllm_would_misread_is_written_anew_and_rounds_inputs_alike(export, tmp_path, case):
    folder, weights = export(case)
    misleading = {"modules_to_not_convert": ["o_proj"], "exclude": ["re:.*o_proj"], "ignore": ["re:.*o_proj"]}
    broken = runs.edited(folder, tmp_path / "in", config=declaring(**misleading))
    assert "o_proj" in verify(broken, status=1)["problems"][0]
    output = convert(broken, tmp_path / "out").folder
    assert section_of(output)["quant_method"] == "compressed-tensors"
    assert_decodes(output, weights)

    inputs = torch.randn(4, 256, generator=torch.Generator().manual_seed(0))
    before, after = (Model.open(it).as_served().input_rounding(Role(Kind.EXPERT, DOWN, 0)) for it in (folder, output))
    assert before is after is None if case == "awq" else torch.equal(before(inputs), after(inputs))


@pytest.mark.parametrize("case", ["FP8", "W8A8 static", "FP8_DYNAMIC", "quark fp8", "quark mxfp4"])
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(export, case):
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    name = {"quark fp8": "FP8_DYNAMIC", "quark mxfp4": "MXFP4"}.get(case, case)
    is_preset = ct.is_preset_scheme(name)
    arguments = (
        ct.preset_name_to_scheme(name, []).input_activations if is_preset else ct.QuantizationArgs(**STATIC_INT8)
    )
    inputs = 3 * torch.randn(1, 4, 256, generator=torch.Generator().manual_seed(0))
    scales, zeros = torch.tensor([0.03]).bfloat16().float(), torch.zeros(1)
    if arguments.dynamic:
        scales, zeros = compute_dynamic_scales_and_zp(inputs, arguments, module=None)
    found = Model.open(export(case).folder).as_served().input_rounding(Role(Kind.EXPERT, DOWN, 0))(inputs)
    torch.testing.assert_close(found, ct.fake_quantize(inputs, scales, zeros, arguments))
    assert not torch.allclose(found, inputs, rtol=1e-3)


def test_kl_of_an_export_is_that_of_its_decoded_weights(export, source, tmp_path):
    folder, weights = export("awq")
    decoded = {f"{module}.weight": weight for module, weight in weights.items()}
    twin = runs.edited(source, tmp_path / "twin", lambda tensors: tensors.update(decoded))
    flags = "--text", runs.windows_file(tmp_path), "--reference", source
    found, wanted = (runs.evaluate(it, tmp_path / f"{n}", "kl", *flags) for n, it in enumerate((folder, twin)))
    found, wanted = (report["results"]["kl"]["candidate"] for report in (found, wanted))
    assert found == pytest.approx(wanted, rel=0.02) and found > 0


def reordering(codes, groups, axis):
    """Shuffle one matrix's inputs among its groups, as GPTQ's desc_act leaves them."""

    def shuffle(tensors):
        words = tensors[f"{EXPERT}.{codes}"]
        shuffled = bitstream.pack(bitstream.unpack(words.movedim(axis, 1), 4)[:, ORDER], 4)
        tensors[f"{EXPERT}.{codes}"] = shuffled.movedim(1, axis)
        count = tensors[f"{EXPERT}.{'weight_scale' if axis else 'scales'}"].shape[axis]
        tensors[f"{EXPERT}.{groups}"] = (ORDER * count // 256).int()

    return shuffle


ORDER = torch.randperm(256, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("case", "codes", "groups", "axis"),
    [("gptq v1", "qweight", "g_idx", 0), ("W4A16_ASYM", "weight_packed", "weight_g_idx", 1)],
)
def test_reordered_inputs_are_decoded_and_not_passed_to_vllm(export, tmp_path, case, codes, groups, axis):
    folder = runs.edited(export(case).folder, tmp_path / "in", reordering(codes, groups, axis))
    assert_decodes(folder, {EXPERT: export(case).weights[EXPERT][:, ORDER]})
    assert "reorders the inputs" in convert(folder, tmp_path / "out", status=2).stderr

    damaged = runs.edited(folder, tmp_path / "damaged", lambda tensors: tensors[f"{EXPERT}.{groups}"][5].fill_(9))
    assert "damaged" in "".join(verify(damaged, status=1)["problems"])
    assert "damaged" in convert(damaged, tmp_path / "out", "bf16", status=2).stderr


def test_lost_order_of_inputs_is_not_taken_for_no_reordering(export, tmp_path):
    folder = runs.edited(export("gptq v1").folder, tmp_path / "in", config=declaring(desc_act=True))
    assert "g_idx is missing" in convert(folder, tmp_path / "out", "bf16", status=2).stderr


def test_zero_point_of_nought_borrows_from_its_neighbour_in_version_1():
    zero_points = torch.tensor([[0, 2, 1, 0, 0, 3, 2, 1] * 4], dtype=torch.uint8)
    parts = {"qzeros": bitstream.pack(zero_points, 2) - 0x55555555, "scales": torch.ones(1, 32).half()}
    parts["qweight"] = bitstream.pack(zero_points.T.expand(32, 32), 2).T
    assert not AsymmetricGptq().decode(parts).any()


@pytest.mark.parametrize(("case", "label"), [("gptq v1", "gptq_v2"), ("gptq v2", "gptq")])
def test_gptq_under_the_other_versions_name_is_refused(export, tmp_path, case, label):
    folder = runs.edited(export(case).folder, tmp_path / "in", config=declaring(checkpoint_format=label))
    for target in ("bf16", "vllm-native"):
        assert "checkpoint_format" in convert(folder, tmp_path / target, target, status=2).stderr


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("awq", lambda t: t.pop(f"{EXPERT}.qzeros"), "qzeros is missing, and these AWQ"),
        ("awq", lambda t: t.pop(f"{EXPERT}.scales"), "scales is missing, and these AWQ"),
        ("awq", lambda t: t[f"{EXPERT}.scales"].fill_(1), "absurd size"),
        ("awq", lambda t: t[f"{EXPERT}.scales"][0, 0].fill_(torch.nan), "holds NaN"),
        ("W4A16_ASYM", lambda t: t.pop(f"{EXPERT}.weight_zero_point"), "weight_zero_point is missing"),
        ("FP8_BLOCK", lambda t: t.pop(f"{EXPERT}.weight_scale"), "weight_scale is missing"),
        ("FP8_BLOCK", lambda t: t.update({f"{EXPERT}.weight_scale": torch.ones(3, 2)}), "calls for F32 [2, 2]"),
        ("FP8_DYNAMIC", lambda t: t[f"{EXPERT}.weight_scale"].fill_(1), "absurd size"),
        ("quark mxfp4", lambda t: t.pop(f"{EXPERT}.weight_scale"), "weight_scale is missing"),
        ("quark mxfp4", lambda t: t[f"{EXPERT}.weight_scale"][0, 0].fill_(255), "holds NaN"),
    ],
)
def test_damage_is_called_damage(export, tmp_path, case, change, named):
    folder = runs.edited(export(case).folder, tmp_path / "in", change)
    assert named in "".join(verify(folder, status=1)["problems"])
    assert named in convert(folder, tmp_path / "out", "bf16", status=2).stderr


def group(format, **weights):
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": {"weights": weights}}}


ONLINE = {"config_groups": {"R4": {"type": "hadamard", "apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("section", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"bits": 4, "group_size": 64, "mode": "affine"}, "MLX"),
        (AWQ | {"version": "gemv"}, "AWQ's 'gemv'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ's 'marlin'"),
        (GPTQ | {"bits": 6, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}, "planar"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "auto_round:llm_compressor"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "quark", "global_quant_config": {"weight": MXFP4 | {"dtype": "fp6_e2m3"}}}, "fp6_e2m3"),
        (group("mxfp6-pack-quantized", num_bits=6, type="float"), "mxfp6-pack-quantized"),
        (group("dense", num_bits=4), "dense"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"quant_method": "compressed-tensors", "transform_config": ONLINE}, "'hadamard' transforms"),
    ],
)
def test_other_format_is_refused_by_its_name_before_any_shard_is_opened(tmp_path, section, name):
    (tmp_path / "config.json").write_text(json.dumps(tiny.m2_config() | {"quantization_config": section}))
    (tmp_path / "model.safetensors").write_bytes(b"not read")
    said = [runs.command("inspect", tmp_path, status=2).stderr, *verify(tmp_path, status=1)["problems"]]
    assert all(name in text and "does not read" in text and "Download" not in text for text in said)
