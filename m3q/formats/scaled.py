"""A byte for each weight, times a float scale for the tensor, a row, a group or a block.

These are compressed-tensors' `float-quantized` and `int-quantized`, and the FP8 of Quark and ModelOpt.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Self

import torch

from m3q.formats import declared, integer
from m3q.formats.base import Format, Parts, Sampler, Scheme, Shape, Specs, TensorSpec, has_dtype
from m3q.formats.faults import group_fault
from m3q.formats.fp8 import LARGEST

_SCALE_DTYPES = ("F32", "BF16", "F16")


@dataclass(frozen=True)
class _Scaled(Format):
    """A scheme's group size is the columns that share a scale. There and in `block_rows`, 0 means all."""

    block_rows: int = 0
    block_columns: int = 0
    is_flat: bool = False  # Quark's scales for rows are a vector, and not a column
    declared_schemes: tuple[Scheme, ...] = field(default=(), compare=False)

    dtype, kind, largest_code = "", "", 0.0
    is_weight_only = False
    dialects = ("compressed-tensors",)

    def scheme(self, bits: float | None = None, group_size: int = 0) -> Scheme:
        return Scheme(self, int(bits or 8), self.block_columns)

    @property
    def strategy(self) -> str:
        if self.block_rows == 1:
            return "group" if self.block_columns else "channel"
        return "block" if self.block_rows else "tensor"

    def describe(self, scheme: Scheme) -> str:
        sizes = {"group": f" of {self.block_columns}", "block": f" of {self.block_rows} by {self.block_columns}"}
        return f"{self.name} at {scheme.bits} bits, with a scale for each {self.strategy}{sizes.get(self.strategy, '')}"

    def _with_blocks(self, rows: int, columns: int, *, is_flat: bool = False) -> Self:
        return type(self)(rows, columns, is_flat)

    def configured(self, section: Mapping[str, Any]) -> Self:
        schemes = (self.from_compressed_tensors(*group) for group in declared.weight_groups(section))
        return replace(self, declared_schemes=tuple(dict.fromkeys(filter(None, schemes))))

    def from_compressed_tensors(self, name: str, weights: Mapping[str, Any]) -> Scheme | None:
        is_own = name in (self.compressed_tensors_name, "naive-quantized") and weights.get("type", "int") == self.kind
        if not is_own or declared.is_reordered(weights) or weights["num_bits"] not in self.bit_widths:
            return None
        match weights.get("strategy"), weights.get("group_size"), weights.get("block_structure"):
            case "tensor", _, _:
                format = self._with_blocks(0, 0)
            case "channel", _, _:
                format = self._with_blocks(1, 0, is_flat=weights.get(declared.FLAT, False))
            case "group", int(size), _ if size > 0:
                format = self._with_blocks(1, size)
            case "block", _, [int(rows), int(columns)] if rows > 0 and columns > 0:
                format = self._with_blocks(rows, columns)
            case _:
                return None
        return format.scheme(weights["num_bits"])

    def compressed_tensors_arguments(self, scheme: Scheme) -> dict[str, Any]:
        arguments = {"num_bits": scheme.bits, "type": self.kind, "symmetric": True, "dynamic": False}
        sizes = {"group_size": self.block_columns} if self.strategy == "group" else {}
        blocks = {"block_structure": [self.block_rows, self.block_columns]} if self.strategy == "block" else {}
        return arguments | {"strategy": self.strategy} | sizes | blocks

    def claims(self, specs: Specs) -> bool:
        lost_its_scale = bool(self.declared_schemes) and specs.keys() == {"weight"}
        has_scale = has_dtype(specs, "weight_scale", *_SCALE_DTYPES)
        return has_dtype(specs, "weight", self.dtype) and (has_scale or lost_its_scale)

    def scheme_of(self, shape: Shape, specs: Specs) -> Scheme:
        """The shapes cannot show the width of the codes, nor the size of blocks that may be partial."""
        scales = specs.get("weight_scale")
        groups = scales.shape[-1] if scales and scales.shape else 1
        blocks = (0, 0), (1, 0), (1, integer.group_size_of(shape[1], groups)), (128, 128)
        others = [*(self._with_blocks(*each) for each in blocks), self._with_blocks(1, 0, is_flat=True)]
        schemes = [*self.declared_schemes, *(format.scheme() for format in others)]
        fitting = (each for each in schemes if each.format.layout(shape, each, specs)["weight_scale"] == scales)
        return next(fitting, schemes[0])

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        given = found.get("weight_scale")
        counts = tuple(math.ceil(size / block) for size, block in zip(shape, self._block(shape), strict=True))
        if not self.block_rows:
            counts = given.shape if given and given.shape in ((), (1,)) else (1,)
        dtype = given.dtype if given and given.dtype in _SCALE_DTYPES else "F32"
        scales = TensorSpec(dtype, counts[:1] if self.is_flat else counts)
        return {"weight": TensorSpec(self.dtype, shape), "weight_scale": scales}

    def _block(self, shape: Shape) -> tuple[int, int]:
        return self.block_rows or shape[0], self.block_columns or shape[1]

    def block(self, scheme: Scheme) -> tuple[int, int]:
        return self.block_rows or 1, self.block_columns or 1

    def axes(self, suffix: str) -> tuple[int | None, int | None]:
        if suffix == "weight":
            return 0, 1
        return 0 if self.block_rows else None, 1 if self.block_columns else None

    def _spread(self, values: torch.Tensor, shape: Shape) -> torch.Tensor:
        """Scales or zero points in F32, in a shape that broadcasts over the matrix. The last block may be partial."""
        values = values.float().reshape(len(values) if self.block_rows else 1, -1)
        for axis, size in enumerate((self.block_rows, self.block_columns)):
            values = values.repeat_interleave(size, axis).narrow(axis, 0, shape[axis]) if size > 1 else values
        return values

    def decode(self, parts: Parts) -> torch.Tensor:
        weight = parts["weight"].float()
        if "weight_zero_point" in parts:
            weight -= self._spread(parts["weight_zero_point"], weight.shape)
        return weight.mul_(self._spread(parts["weight_scale"], weight.shape))

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        rows, columns = self._block(sampler.shape)
        blocks = [
            row // rows * math.ceil(sampler.shape[1] / columns) + column // columns for row, column in sampler.spots
        ]
        return sampler.runs("weight")[:, :columns].float() * sampler.read("weight_scale", blocks, 1)

    def faults(self, parts: Parts, shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        is_signed = self.kind == "int"
        return {"weight_scale": group_fault(parts, "weight_scale", self.decode, self.largest_code, is_signed=is_signed)}

    def stock_scheme(self, scheme: Scheme) -> Scheme:
        return replace(scheme, format=self._with_blocks(self.block_rows, self.block_columns))

    def holds(self, scheme: Scheme, source: Scheme) -> bool:
        return scheme in (source, source.format.stock_scheme(source))

    def recode(self, suffix: str, parts: Parts, shape: Shape, scheme: Scheme, source: Scheme) -> torch.Tensor:
        return parts[suffix].reshape(scheme.layout(shape)[suffix].shape)


@dataclass(frozen=True)
class ScaledFp8(_Scaled):
    name, compressed_tensors_name = "FP8", "float-quantized"
    dtype, kind, largest_code = "F8_E4M3", "float", LARGEST
    suffixes = ("weight", "weight_scale")
    bit_widths = (8,)
    modelopt_algorithms = MappingProxyType({"FP8": True})

    def round_inputs(self, inputs: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        """By a static scale. vLLM gives all of a layer's experts the largest of theirs."""
        assert scales is not None
        step = scales.max()
        return (inputs / step).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn).float().mul_(step)


@dataclass(frozen=True)
class ScaledIntegers(_Scaled):
    """Codes narrower than 8 bits take a byte each too."""

    needed_suffixes: tuple[str, ...] = field(default=(), compare=False)
    input_bits: int = field(default=8, compare=False)

    name = compressed_tensors_name = "int-quantized"
    dtype, kind, largest_code = "I8", "int", 128.0
    suffixes = ("weight", "weight_scale", "weight_zero_point")
    bit_widths = (2, 3, 4, 5, 6, 7, 8)
    is_source = False

    def configured(self, section: Mapping[str, Any]) -> Self:
        groups = (group[1] for group in declared.weight_groups(section) if self.from_compressed_tensors(*group))
        return replace(super().configured(section), needed_suffixes=declared.needed_suffixes(groups))

    def declared_suffixes(self, scheme: Scheme) -> tuple[str, ...]:
        return self.needed_suffixes

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        layout = super().layout(shape, scheme, found)
        zero_points = TensorSpec("I8", layout["weight_scale"].shape)
        return layout | ({"weight_zero_point": zero_points} if "weight_zero_point" in found else {})

    def faults(self, parts: Parts, shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        unserved = "holds zero points, which vLLM takes only beside packed weights. Run `m3q convert --target bf16`."
        found = super().faults(parts, shape, scheme)
        return found | ({"weight_zero_point": unserved} if "weight_zero_point" in parts else {})

    def for_inputs(self, kind: str, bits: int, group_size: int | None) -> Format | None:
        return ScaledIntegers(input_bits=bits) if kind == "int" and bits in (4, 8) and not group_size else None

    def round_inputs(self, inputs: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        """Symmetrically: by the largest static scale, or with a scale for each token."""
        largest = 2 ** (self.input_bits - 1) - 1
        steps = inputs.abs().amax(-1, keepdim=True) / largest if scales is None else scales.max()
        steps = steps.clamp(min=torch.finfo(torch.float32).tiny)
        return (inputs / steps).round_().clamp_(-largest - 1, largest).mul_(steps)
