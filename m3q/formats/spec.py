"""A tensor as a safetensors header describes it, and what every storage format provides."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from m3q.configs.scheme import Scheme

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I32": torch.int32,
    "F32": torch.float32,
    "I64": torch.int64,
    "F64": torch.float64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class TensorSpec:
    dtype: str
    shape: Shape

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        return cls(_DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def is_f32_scalar(self) -> bool:
        return self.dtype == "F32" and self.shape in ((), (1,))

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Storage(Protocol):
    """One way to store a weight as tensors. `parts` are keyed by suffix: `weight`, `scales` and so on."""

    @property
    def name(self) -> str: ...

    def claims(self, parts: Mapping[str, TensorSpec]) -> bool:
        """Whether the parts are meant to be this format, whole or not."""

    def scheme(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> Scheme:
        """What the headers imply. Damaged parts give one whose layout they fail to match."""

    def layout(self, shape: Shape, parts: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        """What a weight of this shape must consist of. `parts` settle the format's free choices."""

    def decode(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor: ...


def has_dtype(parts: Mapping[str, TensorSpec], suffix: str, *dtypes: str) -> bool:
    return suffix in parts and parts[suffix].dtype in dtypes
