"""Weights stored as they are, in BF16, F16 or F32."""

from dataclasses import dataclass

import torch

from m3q.formats.base import Format, Parts, Sampler, Scheme, Shape, Specs, TensorSpec, has_dtype


@dataclass(frozen=True)
class Plain(Format):
    name = "unquantized"
    suffixes = ("weight",)
    bit_widths, group_size = (16,), 0
    is_coarse = False

    def claims(self, specs: Specs) -> bool:
        return has_dtype(specs, "weight", "BF16", "F16", "F32")

    def scheme_of(self, shape: Shape, specs: Specs) -> Scheme:
        return self.scheme()

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec(found["weight"].dtype if found else "BF16", shape)}

    def decode(self, parts: Parts) -> torch.Tensor:
        return parts["weight"]

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        return sampler.runs("weight")

    def block(self, scheme: Scheme) -> tuple[int, int]:
        return 1, 1

    def stock_scheme(self, scheme: Scheme) -> Scheme:
        return scheme
