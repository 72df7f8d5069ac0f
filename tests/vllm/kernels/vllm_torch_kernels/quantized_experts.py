"""Experts in the formats that vLLM serves with no plugin, decoded from the parameters that vLLM made and loaded.

Activations are never rounded, so that a W4A4 checkpoint can be compared exactly. Instead each layer notes its largest
inputs, for a test to hold against the input scales.
"""

import torch
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.quantization import auto_awq, modelopt
from vllm.model_executor.layers.quantization import mxfp4 as any_mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4 as mxfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as nvfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as fp8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_int8 as int8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as integer,
)
from vllm.model_executor.layers.quantization.quark import quark, quark_moe
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import break_fp4_bytes

from vllm_torch_kernels.experts import mix_experts
from vllm_torch_kernels.packed import decode_packed
from vllm_torch_kernels.release import replace


def _codes_and_scales(layer):
    codes = "weight_packed" if hasattr(layer, "w2_weight_packed") else "weight"
    return [(getattr(layer, f"{w}_{codes}"), getattr(layer, f"{w}_weight_scale")) for w in ("w13", "w2")]


def _decode_integer(method, layer):
    zeros = (None, None) if method.symmetric else (layer.w13_weight_zero_point, layer.w2_weight_zero_point)
    stacks = zip(_codes_and_scales(layer), zeros, strict=True)
    return [decode_packed(words, scales, method.num_bits, zero_words) for (words, scales), zero_words in stacks]


def _decode_awq(method, layer):
    def codes(words):
        shifts = 4 * torch.tensor(auto_awq._REVERSE_AWQ_PACK_ORDER)
        return (words[..., None] >> shifts & 15).flatten(-2)

    def decode(words, zero_words, scales):
        groups = codes(words).unflatten(1, (scales.shape[1], -1)) - codes(zero_words)[:, :, None]
        return (groups * scales[:, :, None]).flatten(1, 2).mT

    return [decode(*(getattr(layer, f"{w}_{part}") for part in ("qweight", "qzeros", "scales"))) for w in ("w13", "w2")]


def _decode_bytes(method, layer):
    """FP8 or INT8, with a scale for each row or block, or for each of gate, up and down."""

    def decode(codes, scales):
        scales = scales.view(len(codes), -1, 1) if scales.ndim < 3 else scales
        for axis in (1, 2):
            scales = scales.repeat_interleave(codes.shape[axis] // scales.shape[axis], axis)
        return codes.float() * scales

    return [decode(*stack) for stack in _codes_and_scales(layer)]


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


def _integer_backend(weight_key, **_):
    """Marlin where a GPU would take it, since vLLM allows the other kernels fewer layouts."""
    is_marlin = MarlinExperts._supports_quant_scheme(weight_key, None)
    return WNA16MoEBackend.MARLIN if is_marlin else WNA16MoEBackend.EMULATION, None


def install():
    replace(integer, select_wna16_moe_backend=_integer_backend)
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
    replace(auto_awq, select_wna16_moe_backend=lambda *_, **__: (WNA16MoEBackend.EMULATION, None))
    replace(auto_awq, check_moe_marlin_supports_layer=lambda *_, **__: True)
    _serve_decoded(auto_awq.AutoAWQMoEMethod, _decode_awq)
    replace(fp8, select_fp8_moe_backend=lambda **_: (None, None))
    _serve_decoded(fp8.CompressedTensorsW8A8Fp8MoEMethod, _decode_bytes)
    replace(int8, select_int8_moe_backend=lambda **_: (None, None))
    _serve_decoded(int8.CompressedTensorsW8A8Int8MoEMethod, _decode_bytes)
    replace(quark_moe, select_mxfp4_moe_backend=lambda *_, **__: (Mxfp4MoeBackend.EMULATION, object))
    _serve_decoded(quark_moe.QuarkOCP_MX_MoEMethod, _decode_mxfp4)
    # These configs refuse F32 on behalf of the GPU kernels.
    configs = modelopt.ModelOptNvFp4Config, modelopt.ModelOptMixedPrecisionConfig
    for config in (*configs, auto_awq.AutoAWQConfig, quark.QuarkConfig):
        replace(config, get_supported_act_dtypes=lambda self: [torch.bfloat16, torch.float16, torch.float32])
