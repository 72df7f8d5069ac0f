"""The scales of an FP8 KV cache, held against what transformers caches. `tests/vllm` shows that vLLM loads them."""

import json

import pytest
import torch

from m3q.formats.kv_cache import cache_scale, through_fp8_cache
from tests import runs, tiny

SMALL = "--effort", "rtn", "--samples", 2
FP8 = "--cache", "fp8"


def scales_of(folder):
    return {name: t.item() for name, t in tiny.read(folder).items() if name.endswith((".k_scale", ".v_scale"))}


def declared(run):
    return run.json("config.json")["quantization_config"].get("kv_cache_scheme")


def served(folder, *flags):
    return runs.command("serve", folder, "--print", *flags).stdout


@pytest.mark.parametrize("family", ["m2", "m3", "granite"])
def test_scales_hold_what_transformers_caches_on_other_and_longer_text(editable, tmp_path, family):
    def louden(tensors):  # beyond what an FP8 cache holds with no scale
        norm = "input_layernorm" if family == "granite" else "self_attn.k_norm"
        (name,) = (name for name in tensors if name.endswith(f"model.layers.0.{norm}.weight") and "vision" not in name)
        tensors[name] += 600

    source = editable(family, louden)
    scales = scales_of(runs.quantize(source, tmp_path / "out", *SMALL, "--bits", 8).folder)
    with torch.no_grad():
        cache = tiny.load(source)(input_ids=tiny.windows(1, 160, seed=7), use_cache=True).past_key_values.layers

    assert cache[0].keys.abs().max() > 448
    assert len(scales) == 2 * (1 if family == "m3" else len(cache))  # vLLM loads none for M3's sparse layers
    for name, scale in scales.items():
        layer = cache[int(name.split(".")[-3])]
        cached = layer.keys if name.endswith("k_scale") else layer.values
        assert 2 < 448 * scale / cached.abs().max() < 12
        assert (through_fp8_cache(torch.tensor(scale), cached) - cached).norm() < 0.04 * cached.norm()


@pytest.mark.parametrize(("peak", "scale"), [(112, 1), (113, 2), (0, 2**-24), (1e30, 256)])
def test_scale_is_a_power_of_two_that_any_type_and_kernel_can_use(peak, scale):
    assert cache_scale(torch.tensor(peak)).half().item() == scale


@pytest.mark.parametrize("other", ["k_proj.k_scale", "attn.k_scale", "k_proj.output_scale"])
def test_a_scale_under_two_names_is_a_second_copy_and_must_be_equal(editable, tmp_path, other):
    def store(tensors, second):
        tensors["model.layers.0.self_attn.k_scale"] = torch.tensor([0.5])
        tensors[f"model.layers.0.self_attn.{other}"] = torch.tensor([second])

    source = editable("m2", lambda tensors: store(tensors, 0.5))
    assert "second copies" in json.dumps(runs.convert(source, tmp_path / "same", "bf16").manifest["left_out"])
    tensors = tiny.read(source)
    store(tensors, 4.0)
    tiny.save(source, tensors)
    refusal = runs.command("convert", source, "--target", "bf16", "-o", tmp_path / "other", status=2).stderr
    assert "but differ" in refusal and other in refusal


def test_with_no_data_there_are_none(made):
    assert not scales_of(made("m2", "mixed"))


def test_compressed_tensors_has_them_only_for_an_fp8_cache(trained, tmp_path):
    packed = runs.quantize(trained("m2"), tmp_path / "packed", *SMALL, "--mix", "layer", "--bits", 4).folder
    exact = runs.convert(packed, tmp_path / "exact")
    assert not scales_of(exact.folder) and not declared(exact) and "k_scale" in json.dumps(exact.manifest["left_out"])

    rounded = runs.convert(packed, tmp_path / "rounded", "vllm-native", *FP8)
    assert scales_of(rounded.folder) == scales_of(packed) != {} and declared(rounded)["num_bits"] == 8
    assert "--kv-cache-dtype fp8" in served(rounded.folder) and "TRITON_ATTN" not in served(rounded.folder)
    # FlashInfer would apply the scales to this cache too.
    assert "--kv-cache-dtype bfloat16 --attention-backend TRITON_ATTN" in served(rounded.folder, "--cache", "bf16")


@pytest.mark.parametrize(
    ("conversion", "has_scales", "is_declared"),
    [
        (("nvfp4",), True, False),
        (("nvfp4", "--dense-format", "mxfp8"), False, False),
        (("mxfp4",), False, False),
        (("mxfp4", *FP8), True, True),
    ],
)
def test_fp4_changes_vllms_default_cache_only_when_asked(trained, tmp_path, conversion, has_scales, is_declared):
    run = runs.convert(trained("m2"), tmp_path / "out", *conversion, *SMALL, "--calib", runs.windows_file(tmp_path))
    assert (bool(scales_of(run.folder)), bool(declared(run))) == (has_scales, is_declared)
