"""A tensor as a safetensors header describes it, and what every storage format provides."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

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


@dataclass(frozen=True)
class Sampler:
    """Reads a short run of weights at each of some spots, in many matrices of one shape and format at once."""

    shape: Shape
    spots: Sequence[tuple[int, int]]  # the row and column where a run starts; the column is a multiple of the width
    width: int  # a multiple of 32
    read: Callable[[str, Sequence[int], int], torch.Tensor]  # suffix, first elements, count: [matrices * spots, count]

    def runs(self, suffix: str, weights_per_element: int = 1) -> torch.Tensor:
        """Of a tensor whose rows are the matrix's."""
        starts = [(row * self.shape[1] + column) // weights_per_element for row, column in self.spots]
        return self.read(suffix, starts, max(self.width // weights_per_element, 1))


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

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        """Weights from around each spot, one row each, decoded closely enough to tell their size."""

    def faults(self, parts: Mapping[str, torch.Tensor], shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        """By suffix, why a kernel could not use that tensor's values. `parts` has any input scale too.

        It takes the codes from `parts` only if it must: reading them costs as much as reading the model.
        """


class InputFormat(Protocol):
    """A format whose kernels round the activations as well as the weights."""

    def round_inputs(self, inputs: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        """F32 `[..., columns]` as the kernel sees it. `scales` are those stored for the matrices that it runs."""


class Activations(NamedTuple):
    """How a server rounds the inputs of a matrix."""

    format: InputFormat
    scale_suffix: str | None = None  # of the calibrated scale; None if every scale is found from the inputs


def has_dtype(parts: Mapping[str, TensorSpec], suffix: str, *dtypes: str) -> bool:
    return suffix in parts and parts[suffix].dtype in dtypes
