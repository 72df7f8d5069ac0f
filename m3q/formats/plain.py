"""Weights stored as they are, in BF16, F16 or F32."""

from collections.abc import Mapping

import torch

from m3q.configs.scheme import PLAIN, Scheme
from m3q.formats.spec import Sampler, Shape, TensorSpec, has_dtype


class Plain:
    name = "unquantized"

    def claims(self, parts: Mapping[str, TensorSpec]) -> bool:
        return has_dtype(parts, "weight", "BF16", "F16", "F32")

    def scheme(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> Scheme:
        return PLAIN

    def layout(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec(parts["weight"].dtype, shape)}

    def decode(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return parts["weight"]

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        return sampler.runs("weight")

    def faults(self, parts: Mapping[str, torch.Tensor], shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        return {}
