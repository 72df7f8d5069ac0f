"""Checkpoints that other tools' own code quantized and packed. Each comes with the weights that the tool meant."""

import json
import shutil
from typing import NamedTuple

import torch
from torch import nn

from tests import tiny

AWQ = {"quant_method": "awq", "version": "gemm", "zero_point": True, "modules_to_not_convert": None}
GPTQ = {"quant_method": "gptq", "sym": False, "desc_act": False}
AUTO_ROUND = {"quant_method": "auto-round", "sym": False, "data_type": "int"}
PLAIN_AUTO_ROUND = AUTO_ROUND | {"sym": True, "packing_format": "auto_round"}
MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0", "is_dynamic": False}
BY_ROW = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "is_dynamic": False}


class Export(NamedTuple):
    folder: object
    weights: dict  # by module, in F32


def small_source(folder):
    """Its matrices are not square, so that a scale for each row is not one for each group of 128."""
    config = tiny.m2_config(layers=1, intermediate_size=256, num_local_experts=4)
    return tiny.build(folder, config, steps=0)


def linears(tensors, has_attention=True):
    """Take the layers' matrices out of `tensors`, as modules."""
    for name in [name for name in tensors if (has_attention and name.endswith("_proj.weight")) or ".experts." in name]:
        weight = tensors.pop(name)
        linear = nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype).requires_grad_(False)
        linear.weight.copy_(weight)
        yield name.removesuffix(".weight"), linear


def saved(source, folder, tensors, section):
    shutil.copytree(source, folder)
    tiny.save(folder, tensors)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": section}))
    return folder


def packed_by(source, folder, pack, section, *, is_reordered=False, least_zero=1):
    """`pack(linear, scales, zero points, groups)` gives a tool's module for weights that lie on that grid already.

    As in the tools that these packers come from, all else is stored in F16. Most cannot store a zero point of 0.
    """
    tensors, weights, top, size = tiny.read(source), {}, 2 ** section["bits"] - 1, section["group_size"]
    for module, linear in linears(tensors):
        weight, width = linear.weight.float(), linear.in_features if size == -1 else size
        order = torch.arange(linear.in_features)
        order = torch.randperm(len(order), generator=torch.Generator().manual_seed(0)) if is_reordered else order
        low, high = weight[:, order].unflatten(1, (-1, width)).aminmax(dim=-1)
        if section.get("sym"):
            low, high = -torch.maximum(-low, high), torch.maximum(-low, high)
        scales = ((high - low) / top).half().float()
        zeros = (
            torch.full_like(scales, (top + 1) / 2)
            if section.get("sym")
            else (-low / scales).round().clamp(least_zero, top)
        )
        groups = order.argsort() // width
        codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
        linear.weight.data = weights[module] = (codes - zeros[:, groups]) * scales[:, groups]
        state = pack(linear, scales, zeros, groups.int()).state_dict()
        tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in state.items()}
    tensors = {name: it.half() if it.dtype == torch.bfloat16 else it for name, it in tensors.items()}
    return Export(saved(source, folder, tensors, section), weights)


def by_auto_round(source, folder, packing, **settings):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    section = {"bits": 4, "group_size": 64} | settings
    bits, size = section["bits"], section["group_size"]

    def pack(linear, scales, zeros, groups):
        if packing == "awq":
            return WQLinear_GEMM.from_linear(
                linear, bits, size, False, scales.T.contiguous(), zeros.T.contiguous(), "cpu"
            )
        layer_class = (qlinear_torch_zp if packing == "v1" else qlinear_torch).QuantLinear
        layer = layer_class(bits, size, linear.in_features, linear.out_features, bias=False)
        layer.device = "cpu"
        layer.pack(linear, scales, zeros, device="cpu")
        return layer

    return packed_by(source, folder, pack, section)


def by_compressed_tensors(source, folder, preset, inputs=None, has_attention=True, **changes):
    """The library's preset, with these changes to its arguments for weights and for inputs."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = ct.QuantizationArgs(**scheme.weights.model_dump() | changes)
    if inputs:
        scheme.input_activations = ct.QuantizationArgs(**inputs)
    tensors, weights, model = tiny.read(source), {}, nn.Module()
    modules = dict(linears(tensors, has_attention))
    for name, linear in modules.items():
        *parents, last = name.split(".")
        place = model
        for parent in parents:
            place = place._modules.setdefault(parent, nn.Module())
        place.add_module(last, linear)
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}))
    for name, linear in modules.items():
        weight, (down, across) = linear.weight, (*linear.weight_scale.shape, 1)[:2]
        blocks = weight.unflatten(1, (across, -1)).unflatten(0, (down, -1))
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
        linear.weight_scale.data = scales = scales.view_as(linear.weight_scale).to(weight.dtype)
        linear.weight_zero_point = nn.Parameter(zeros := zeros.view_as(scales), requires_grad=False)
        if hasattr(linear, "input_scale"):
            linear.input_scale.data.fill_(0.03)
        codes = ct.quantize(weight, scales, zeros, arguments)
        weights[name] = ct.dequantize(codes.float(), scales.float(), zeros.float(), arguments)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.quantization_config.ignore = ["lm_head", *([] if has_attention else ["re:.*self_attn"])]
    compressor.update_config(saved(source, folder, tensors | model.state_dict(), {}))
    return Export(folder, weights)


def as_quark(export, folder, weight, inputs=None):
    """compressed-tensors' bytes under Quark's names and config. tests/convert/test_other_tools.py runs Quark itself."""
    tensors = {name.replace("weight_packed", "weight"): tensor for name, tensor in tiny.read(export.folder).items()}
    if weight["qscheme"] == "per_channel":
        tensors |= {name: tensor.flatten() for name, tensor in tensors.items() if name.endswith("weight_scale")}
    section = {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight, "input_tensors": inputs, "output_tensors": None, "bias": None},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": json.loads((export.folder / "config.json").read_text())["quantization_config"]["ignore"],
        "export": {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"},
    }
    return Export(saved(export.folder, folder, tensors, section), export.weights)


def assert_decodes(folder, weights):
    """Exactly, or to the nearest BF16 if that is what the format, or the folder, holds."""
    from m3q.models.model import Model

    model = Model.open(folder)
    found = {stored.module: model.weight(role) for role, stored in model.inventory.weights.items()}
    assert weights
    for module, weight in weights.items():
        assert torch.equal(found[module], weight.to(found[module].dtype)), module
