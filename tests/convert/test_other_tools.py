"""Files that tools outside the development environment wrote. Each test is skipped unless its tool can be imported.

docs/testing.md says how to run them.
"""

import importlib.util
import json
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests import runs, tiny
from tests.convert import exports
from tests.convert.exports import assert_decodes, packed_by
from tests.runs import convert, verify


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return exports.small_source(tmp_path_factory.mktemp("small") / "source")


def assert_passes_through(folder, source, weights, tmp_path):
    assert_decodes(folder, weights)
    native = convert(folder, tmp_path / "native").folder
    assert_decodes(native, weights)
    verify(native, "--source", folder)
    return native


def test_autoawq(source, tmp_path):
    layer = pytest.importorskip("awq.modules.linear.gemm").WQLinear_GEMM

    def pack(linear, scales, zeros, groups):
        return layer.from_linear(linear, 4, 128, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())

    section = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    folder, weights = packed_by(source, tmp_path / "in", pack, section)
    verify(folder, "--source", source)
    assert_passes_through(folder, source, weights, tmp_path)


@pytest.mark.parametrize(("bits", "is_reordered"), [(2, False), (3, True), (4, True), (4, False), (8, False)])
@pytest.mark.parametrize("sym", [True, False])
def test_autogptq(source, tmp_path, bits, is_reordered, sym):
    if not (package := importlib.util.find_spec("auto_gptq")):
        pytest.skip("needs auto-gptq")
    # The package imports only beside transformers 4, and this file of it beside any.
    path = Path(package.origin).parent / "nn_modules/qlinear/qlinear_cuda.py"
    spec = importlib.util.spec_from_file_location("qlinear_cuda", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))

    def pack(linear, scales, zeros, groups):
        layer = module.QuantLinear(bits, 64, linear.in_features, linear.out_features, bias=False)
        layer.pack(linear, scales, zeros.clone(), groups)
        return layer

    section = {"quant_method": "gptq", "bits": bits, "group_size": 64, "sym": sym, "desc_act": is_reordered}
    folder, weights = packed_by(source, tmp_path / "in", pack, section, is_reordered=is_reordered)
    assert_decodes(convert(folder, tmp_path / "bf16", "bf16").folder, weights)
    if not is_reordered:
        assert_passes_through(folder, source, weights, tmp_path)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("format", ["gptq", "gptq_v2"])
def test_gptqmodel(source, tmp_path, bits, format):
    gptqmodel = pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = gptqmodel.QuantizeConfig(bits=bits, group_size=64, sym=False, desc_act=True, format=format)

    def pack(linear, scales, zeros, groups):
        sizes = {"in_features": linear.in_features, "out_features": linear.out_features}
        layer = TorchLinear(bits=bits, group_size=64, sym=False, desc_act=True, bias=False, **sizes)
        layer.pack_original(linear, scales, zeros, groups)
        if format == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, config)
        return layer

    section = json.loads(json.dumps(config.to_dict()))
    assert_decodes(*packed_by(source, tmp_path / "in", pack, section, is_reordered=True, least_zero=0))


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp4_weight_only", "ptpc_fp8"])
def test_quark(source, tmp_path, scheme):
    quark = pytest.importorskip("quark.torch")
    from quark.torch.utils.pack import Pack_fp4

    config = quark.LLMTemplate.get("minimax_m2").get_config(scheme=scheme)
    quark.ModelQuantizer(config).direct_quantize_checkpoint(str(source), str(folder := tmp_path / "in"), device="cpu")
    tensors, weights = tiny.read(folder), {}
    for module in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        codes, scales = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"]
        if codes.dtype == torch.uint8:
            codes, scales = Pack_fp4(None, "fp4").unpack(codes, reorder=True), 2 ** (scales.float() - 127)
        groups = codes.float().unflatten(1, (scales.numel() // len(codes), -1))
        weights[module] = (groups * scales.view(len(codes), -1, 1)).flatten(1)
    verify(assert_passes_through(folder, source, weights, tmp_path), "--source", source)


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_llm_compressor(source, tmp_path, scheme):
    ignore = ["lm_head", r"re:.*\.gate$", "re:.*embed_tokens"]
    folder = tmp_path / "in"
    pytest.importorskip("llmcompressor").model_free_ptq(source, folder, scheme, ignore=ignore, device="cpu")
    found = runs.decoded_by_compressed_tensors(folder)
    decoded = tiny.read(convert(folder, tmp_path / "bf16", "bf16").folder)
    assert all(torch.equal(found[name].to(tensor.dtype), tensor) for name, tensor in decoded.items())
    verify(convert(folder, tmp_path / "native").folder, "--source", source)


@pytest.mark.parametrize("case", ["3-symmetric", "4-asymmetric", "7-symmetric", "4-reordered", "8-asymmetric"])
def test_older_compressed_tensors(source, tmp_path, case):
    """With a release before 0.14 first on the path."""
    if not importlib.util.find_spec("compressed_tensors.compressors.quantized_compressors"):
        pytest.skip("needs an older compressed-tensors")
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors import quantization as ct

    bits, kind = int(case[0]), case[2:]
    actorder = "group" if kind == "reordered" else None
    arguments = ct.QuantizationArgs(num_bits=bits, group_size=64, symmetric=kind != "asymmetric", actorder=actorder)
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=arguments)

    def pack(linear, scales, zeros, groups):
        state = {"m.weight": linear.weight.data, "m.weight_scale": scales}
        state["m.weight_zero_point"] = (zeros - 2 ** (bits - 1)).char()
        state |= {"m.weight_g_idx": groups} if actorder else {}
        # Releases before 0.10 want the arguments in place of the scheme.
        known = {"m": scheme if version("compressed-tensors").split(".")[1] not in "6789" else arguments}
        parts = {name[2:]: part for name, part in PackedQuantizationCompressor().compress(state, known).items()}
        return SimpleNamespace(state_dict=lambda: parts)

    config = ct.QuantizationConfig(config_groups={"0": scheme}, format="pack-quantized", ignore=["lm_head"])
    section = json.loads(config.model_dump_json()) | {"bits": bits, "group_size": 64, "sym": arguments.symmetric}
    folder, weights = packed_by(source, tmp_path / "in", pack, section, is_reordered=bool(actorder), least_zero=0)
    assert_decodes(folder, weights) if actorder else assert_passes_through(folder, source, weights, tmp_path)
