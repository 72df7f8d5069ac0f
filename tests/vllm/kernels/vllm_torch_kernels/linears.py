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
        return True, None

    def process_weights_after_loading(self, layer):
        def outputs_first(name):
            parameter = getattr(layer, name)
            return parameter.data.T if getattr(parameter, "output_dim", 0) else parameter.data

        zeros = outputs_first(self.w_zp_name) if self.config.zero_points else None
        words, scales = outputs_first(self.w_q_name), outputs_first(self.w_s_name)
        layer.decoded = decode_packed(words, scales, self.config.weight_type.size_bits, zeros)

    def apply_weights(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, layer.decoded.to(x.dtype), bias)


def install():
    register_linear_kernel(PackedIntegerKernel, PlatformEnum.CPU, "mp")
    register_linear_kernel(EmulationMxfp8LinearKernel, PlatformEnum.CPU, "mxfp8")
