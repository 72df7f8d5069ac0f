"""Quantized attention, shared-expert and dense matrices, through vLLM's own register of linear kernels."""

import torch
from vllm.model_executor.kernels.linear import register_linear_kernel
from vllm.model_executor.kernels.linear.mixed_precision import MPLinearKernel
from vllm.model_executor.kernels.linear.mxfp8.emulation import EmulationMxfp8LinearKernel
from vllm.platforms import PlatformEnum

from vllm_torch_kernels.packed import decode_packed


class PackedIntegerKernel(MPLinearKernel):
    @classmethod
    def get_min_capability(cls):
        return 0

    @classmethod
    def can_implement(cls, config):
        return not config.zero_points, "zero points are not implemented"

    def process_weights_after_loading(self, layer):
        words, scales = getattr(layer, self.w_q_name).data, getattr(layer, self.w_s_name).data
        layer.decoded = decode_packed(words, scales, self.config.weight_type.size_bits)

    def apply_weights(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, layer.decoded.to(x.dtype), bias)


def install():
    register_linear_kernel(PackedIntegerKernel, PlatformEnum.CPU, "mp")
    register_linear_kernel(EmulationMxfp8LinearKernel, PlatformEnum.CPU, "mxfp8")
