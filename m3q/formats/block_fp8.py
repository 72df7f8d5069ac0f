"""FP8 weights with one scale for each block, as in MiniMax M2."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from m3q.configs.scheme import Number, Scheme
from m3q.formats.scales import group_fault
from m3q.formats.spec import Sampler, Shape, TensorSpec, has_dtype

LARGEST = 448.0
_SMALLEST_INPUT_SCALE = 1 / (LARGEST * 512)  # vLLM's floor


@dataclass(frozen=True)
class BlockFp8:
    block_rows: int = 128
    block_columns: int = 128
    name = "block FP8"

    def claims(self, parts: Mapping[str, TensorSpec]) -> bool:
        return has_dtype(parts, "weight", "F8_E4M3")

    def scheme(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> Scheme:
        return Scheme(8, self.block_columns, Number.BLOCK_FP8)

    def layout(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        blocks = (math.ceil(shape[0] / self.block_rows), math.ceil(shape[-1] / self.block_columns))
        scale_dtype = "BF16" if has_dtype(parts, "weight_scale_inv", "BF16") else "F32"
        return {"weight": TensorSpec("F8_E4M3", shape), "weight_scale_inv": TensorSpec(scale_dtype, blocks)}

    def decode(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        rows, columns = parts["weight"].shape
        # The last block may be partial, so the block size cannot be inferred from the shapes.
        scales = parts["weight_scale_inv"].float().repeat_interleave(self.block_columns, 1)[:, :columns]
        scales = scales.repeat_interleave(self.block_rows, 0)[:rows]
        return (parts["weight"].float() * scales).bfloat16()  # a product, despite the tensor's name

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        across = math.ceil(sampler.shape[1] / self.block_columns)
        blocks = [row // self.block_rows * across + column // self.block_columns for row, column in sampler.spots]
        return sampler.runs("weight")[:, : self.block_columns].float() * sampler.read("weight_scale_inv", blocks, 1)

    def faults(self, parts: Mapping[str, torch.Tensor], shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        return {"weight_scale_inv": group_fault(parts, "weight_scale_inv", self.decode, LARGEST, is_signed=False)}

    def round_inputs(self, inputs: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        """Each token has a scale for each block's width of columns."""
        columns = inputs.shape[-1]
        size = min(self.block_columns, columns)
        groups = torch.nn.functional.pad(inputs, (0, -columns % size)).unflatten(-1, (-1, size))
        steps = (groups.abs().amax(-1, keepdim=True) / LARGEST).clamp_(min=_SMALLEST_INPUT_SCALE)
        codes = (groups / steps).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
        return codes.float().mul_(steps).flatten(-2)[..., :columns]
