"""Experts in the formats that vLLM serves with no plugin, decoded from the parameters that vLLM made and loaded.

Activations are never rounded, so that a W4A4 checkpoint can be compared exactly. Instead each layer notes its largest
inputs, for a test to hold against the input scales.
"""

import torch
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization import mxfp4 as any_mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4 as mxfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as nvfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as integer,
)
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import break_fp4_bytes

from vllm_torch_kernels.experts import mix_experts
from vllm_torch_kernels.packed import decode_packed
from vllm_torch_kernels.release import replace


def _codes_and_scales(layer):
    return (layer.w13_weight_packed, layer.w13_weight_scale), (layer.w2_weight_packed, layer.w2_weight_scale)


def _decode_integer(method, layer):
    assert method.symmetric, "zero points are not implemented"
    return [decode_packed(words, scales, method.num_bits) for words, scales in _codes_and_scales(layer)]


def _decode_mxfp4(method, layer):
    def decode(pairs, exponents):
        codes = break_fp4_bytes(pairs.flatten(0, 1), torch.float32).view(*exponents.shape, 32)
        return (codes * torch.exp2(exponents.float() - 127)[..., None]).flatten(-2)

    return [decode(pairs, exponents) for pairs, exponents in _codes_and_scales(layer)]


def _decode_nvfp4(method, layer):
    # The GPU kernels use the gate's global scale for the up projection too.
    both = layer.w13_weight_scale_2 if method.uses_weight_scale_2_pattern() else layer.w13_weight_global_scale
    both.data[:, 1] = both.data[:, 0]
    decoded = method.dequantize_weight(layer)
    if isinstance(decoded, tuple):
        return decoded
    _, gate_ups, downs = zip(*decoded, strict=True)  # 0.36 gives a few experts at a time
    return torch.cat(gate_ups), torch.cat(downs)


def _apply(method, layer, x, topk_weights, topk_ids, **_):
    total, peak = mix_experts(method.moe, x, *layer.decoded, topk_weights, topk_ids, layer.expert_map)
    layer.largest_inputs = torch.maximum(layer.largest_inputs, torch.tensor([x.abs().max(), peak]))
    return total


def _serve_decoded(method_class, decode):
    def decode_once(method, layer):
        layer.decoded = decode(method, layer)
        layer.largest_inputs = torch.zeros(2)  # of gate and up, and of down

    replace(
        method_class,
        process_weights_after_loading=decode_once,
        get_fused_moe_quant_config=lambda method, layer: None,
        is_monolithic=False,
        apply=_apply,
    )


def install():
    replace(integer, select_wna16_moe_backend=lambda **_: (WNA16MoEBackend.EMULATION, None))
    for module in (nvfp4, modelopt):
        replace(module, select_nvfp4_moe_backend=lambda **_: (NvFp4MoeBackend.EMULATION, None))
    _serve_decoded(integer.CompressedTensorsWNA16MoEMethod, _decode_integer)
    if hasattr(any_mxfp4, "PackedMxfp4MoEMethod"):  # 0.36: W4A16's method, and the base of W4A4's
        replace(any_mxfp4, select_mxfp4_moe_backend=lambda *_, **__: (Mxfp4MoeBackend.EMULATION, None))
        _serve_decoded(any_mxfp4.PackedMxfp4MoEMethod, _decode_mxfp4)
    else:
        _serve_decoded(mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod, _decode_mxfp4)
    _serve_decoded(nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod, _decode_nvfp4)
    _serve_decoded(modelopt.ModelOptNvFp4FusedMoE, _decode_nvfp4)
    # ModelOpt's configs refuse F32 on behalf of the GPU kernels.
    for config in (modelopt.ModelOptNvFp4Config, modelopt.ModelOptMixedPrecisionConfig):
        replace(config, get_supported_act_dtypes=lambda self: [torch.bfloat16, torch.float16, torch.float32])
