"""FP8 weights with one scale for each block, as in MiniMax M2."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from m3q.configs.scheme import Number, Scheme
from m3q.formats.spec import Shape, TensorSpec, has_dtype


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
