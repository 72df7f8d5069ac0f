"""compressed-tensors' `pack-quantized`: GPTQ's words and scales, transposed. Only asymmetric ones have zero points."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from m3q.formats import affine, bitstream, declared, integer
from m3q.formats.affine import REORDERED, AffineFormat
from m3q.formats.base import ALL, Format, Parts, Sampler, Scheme, Shape, Specs, TensorSpec, has_dtype
from m3q.formats.faults import DAMAGED, group_fault
from m3q.formats.integer import IntegerFormat

NAME = "pack-quantized"
_BIT_WIDTHS = (2, 3, 4, 5, 6, 7, 8)


def _words(count: int, bits: int, *, is_padded: bool = False) -> int:
    return -(-count // (32 // bits)) if is_padded else -(-count * bits // 32)


def _unpack(words: torch.Tensor, bits: int, count: int, *, is_padded: bool = False) -> torch.Tensor:
    """I32 `[..., words]` to U8 `[..., count]`."""
    if is_padded:
        shifts = torch.arange(0, 33 - bits, bits, dtype=torch.int32, device=words.device)
        return ((words.unsqueeze(-1) >> shifts) & (2**bits - 1)).byte().flatten(-2)[..., :count]
    return bitstream.unpack(torch.nn.functional.pad(words, (0, -words.shape[-1] % bits)), bits)[..., :count]


def _pack(codes: torch.Tensor, bits: int, *, is_padded: bool = False) -> torch.Tensor:
    """The inverse of `_unpack`."""
    count, unit = codes.shape[-1], 32 // bits if is_padded else 32
    codes = torch.nn.functional.pad(codes, (0, -count % unit))
    if is_padded:
        shifts = torch.arange(0, 33 - bits, bits, dtype=torch.int32, device=codes.device)
        return (codes.unflatten(-1, (-1, unit)).int() << shifts).sum(-1, dtype=torch.int32)
    return bitstream.pack(codes.flatten(), bits).view(*codes.shape[:-1], -1)[..., : _words(count, bits)]


@dataclass(frozen=True)
class _Packing(Format):
    compressed_tensors_name = NAME
    dialects = ("compressed-tensors",)

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        rows, columns = shape
        dtype = found["weight_scale"].dtype if has_dtype(found, "weight_scale", "BF16", "F32") else "F16"
        return {
            "weight_packed": TensorSpec("I32", (rows, _words(columns, scheme.bits))),
            "weight_scale": TensorSpec(dtype, (rows, columns // scheme.group_size)),
            "weight_shape": TensorSpec("I32" if has_dtype(found, "weight_shape", "I32") else "I64", (2,)),
        } | ({"weight_g_idx": TensorSpec("I32", (columns,))} if "weight_g_idx" in found else {})

    def axes(self, suffix: str) -> tuple[int | None, int | None]:
        return (None, 0) if suffix == "weight_g_idx" else (0, 1)

    def shard(self, suffix: str, part: torch.Tensor, shape: Shape, rows: slice, columns: slice = ALL) -> torch.Tensor:
        if suffix == "weight_shape":
            return part.new_tensor([len(range(size)[span]) for size, span in zip(shape, (rows, columns), strict=True)])
        return super().shard(suffix, part, shape, rows, columns)

    def compressed_tensors_arguments(self, scheme: Scheme) -> dict[str, Any]:
        return super().compressed_tensors_arguments(scheme) | {"type": "int"}

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        """Zero points change sizes little."""
        starts = [(row * sampler.shape[1] + column) * scheme.bits // 32 for row, column in sampler.spots]
        codes = bitstream.unpack(sampler.read("weight_packed", starts, sampler.width * scheme.bits // 32), scheme.bits)
        scales = sampler.runs("weight_scale", scheme.group_size)[:, :1]
        return integer.decode(codes[:, : scheme.group_size].float() - 2 ** (scheme.bits - 1), scales)

    def part_fault(self, suffix: str, part: torch.Tensor, shape: Shape, scheme: Scheme) -> str | None:
        return REORDERED if suffix == "weight_g_idx" else super().part_fault(suffix, part, shape, scheme)

    def faults(self, parts: Parts, shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        if tuple(parts["weight_shape"].tolist()) != shape:
            return {"weight_shape": f"disagrees with config.json. {DAMAGED}"}
        if "weight_g_idx" in parts:
            return {"weight_g_idx": affine.reordering_fault(parts["weight_g_idx"], scheme.group_size)}
        return {"weight_scale": group_fault(parts, "weight_scale", self.decode, 2 ** (scheme.bits - 1), is_signed=True)}


@dataclass(frozen=True)
class PackQuantized(_Packing, IntegerFormat):
    groups: tuple[Mapping[str, Any], ...] = field(default=(), compare=False)  # the `weights` of the config's

    name = NAME
    suffixes = ("weight_packed", "weight_scale", "weight_shape", "weight_g_idx")
    unloaded_suffixes = ("weight_shape",)

    def configured(self, section: Mapping[str, Any]) -> "PackQuantized":
        return PackQuantized(tuple(weights for name, weights in declared.weight_groups(section) if name == NAME))

    def declared_suffixes(self, scheme: Scheme) -> tuple[str, ...]:
        return declared.needed_suffixes(weights for weights in self.groups if weights["num_bits"] == scheme.bits)

    def claims(self, specs: Specs) -> bool:
        return has_dtype(specs, "weight_packed", "I32")

    def scheme_of(self, shape: Shape, specs: Specs) -> Scheme:
        """It also tells the variants that m3q's kernels do not take. Padded 7-bit codes fill as many words as 8-bit."""
        nearest, words = super().scheme_of(shape, specs), specs["weight_packed"].shape[-1:]
        packings = [(bits, is_padded) for is_padded in (False, True) for bits in _BIT_WIDTHS]
        fitting = [each for each in packings if words == (_words(shape[-1], each[0], is_padded=each[1]),)]
        fitting.sort(key=lambda each: all(weights["num_bits"] != each[0] for weights in self.groups))
        bits, is_padded = fitting[0] if fitting else (nearest.bits, False)
        zeros: Literal["packed", "bytes"] | None = None
        if "weight_zero_point" in specs:
            zeros = "bytes" if has_dtype(specs, "weight_zero_point", "I8") else "packed"
        is_usual = not zeros and not is_padded and bits in self.dense_bit_widths
        return Scheme(
            PackQuantized() if is_usual else AffinePackQuantized(zeros, bits * is_padded), bits, nearest.group_size
        )

    def from_compressed_tensors(self, name: str, weights: Mapping[str, Any]) -> Scheme | None:
        bits, is_symmetric = weights["num_bits"], weights.get("symmetric", True)
        is_by_row = weights.get("strategy") in ("group", "channel", None)
        if name != NAME or weights.get("type", "int") != "int" or bits not in _BIT_WIDTHS or not is_by_row:
            return None
        is_usual = is_symmetric and bits in self.dense_bit_widths
        format = PackQuantized() if is_usual else AffinePackQuantized(None if is_symmetric else "packed")
        return Scheme(format, bits, weights.get("group_size"))  # type: ignore[arg-type]

    def constant_part(self, shape: Shape, scheme: Scheme) -> torch.Tensor:
        return torch.tensor(shape)

    def decode(self, parts: Parts) -> torch.Tensor:
        codes = bitstream.unpack(parts["weight_packed"], bits := _dense_bits(parts))
        return affine.decode(
            codes, codes.new_full((), 2 ** (bits - 1)), parts["weight_scale"], parts.get("weight_g_idx")
        )


def _dense_bits(parts: Parts) -> int:
    return parts["weight_packed"].shape[1] * 32 // int(parts["weight_shape"][1])


@dataclass(frozen=True)
class AffinePackQuantized(_Packing, AffineFormat):
    """With zero points, at 7 bits, or in one of the two packings of the library's older releases."""

    zeros: Literal["packed", "bytes"] | None = "packed"  # early releases left them a signed byte each
    padded_bits: int = 0  # the width, if no code crosses a word's edge: ten to a word at 3 bits

    suffixes = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")
    bit_widths = _BIT_WIDTHS
    order_suffix = "weight_g_idx"

    @property
    def name(self) -> str:  # type: ignore[override]
        is_old = self.padded_bits or self.zeros == "bytes"
        return f"{'asymmetric ' if self.zeros else ''}{NAME}{' (an older packing)' if is_old else ''}"

    def claims(self, specs: Specs) -> bool:
        return False  # `PackQuantized` does, and its `scheme_of` names this one

    def scheme_of(self, shape: Shape, specs: Specs) -> Scheme:
        return PackQuantized().scheme_of(shape, specs)

    def from_compressed_tensors(self, name: str, weights: Mapping[str, Any]) -> Scheme | None:
        return PackQuantized().from_compressed_tensors(name, weights)

    def compressed_tensors_arguments(self, scheme: Scheme) -> dict[str, Any]:
        return super().compressed_tensors_arguments(scheme) | {"symmetric": not self.zeros}

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        layout, groups = super().layout(shape, scheme, found), shape[1] // scheme.group_size
        down, across = (_words(size, scheme.bits, is_padded=bool(self.padded_bits)) for size in shape)
        layout["weight_packed"] = TensorSpec("I32", (shape[0], across))
        if self.zeros:
            is_packed = self.zeros == "packed"
            layout["weight_zero_point"] = TensorSpec(
                *(("I32", (down, groups)) if is_packed else ("I8", (shape[0], groups)))
            )
        return layout

    def shard(self, suffix: str, part: torch.Tensor, shape: Shape, rows: slice, columns: slice = ALL) -> torch.Tensor:
        def cut(words: torch.Tensor, count: int, span: slice) -> torch.Tensor:
            return _pack(_unpack(words, bits, count, is_padded=True)[:, span], bits, is_padded=True)

        bits = self.padded_bits
        if bits and suffix == "weight_packed":
            return cut(part[rows], shape[1], columns)
        if bits and suffix == "weight_zero_point" and self.zeros == "packed":
            return cut(super().shard(suffix, part, shape, ALL, columns).T, shape[0], rows).T
        return super().shard(suffix, part, shape, rows, columns)

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        if not self.padded_bits:
            return super().sample(sampler, scheme)
        bits, across = scheme.bits, _words(sampler.shape[1], scheme.bits, is_padded=True)
        words = sampler.read(
            "weight_packed", [row * across for row, _ in sampler.spots], _words(32, bits, is_padded=True)
        )
        groups = sampler.shape[1] // scheme.group_size
        scales = sampler.read("weight_scale", [row * groups for row, _ in sampler.spots], 1)
        return integer.decode(_unpack(words, bits, 32, is_padded=True).float() - 2 ** (bits - 1), scales)

    def codes(self, parts: Parts) -> torch.Tensor:
        return self._unpacked(parts["weight_packed"], parts, int(parts["weight_shape"][1]))

    def zero_points(self, parts: Parts, codes: torch.Tensor) -> torch.Tensor:
        middle = 2 ** ((self.padded_bits or _dense_bits(parts)) - 1)
        if self.zeros == "packed":
            return self._unpacked(parts["weight_zero_point"].T, parts, len(codes)).T
        if self.zeros == "bytes":
            return parts["weight_zero_point"].view(torch.uint8) + middle  # wraps, as two's complement needs
        return codes.new_full(parts["weight_scale"].shape, middle)

    def _unpacked(self, words: torch.Tensor, parts: Parts, count: int) -> torch.Tensor:
        return _unpack(words, self.padded_bits or _dense_bits(parts), count, is_padded=bool(self.padded_bits))

    def group_scales(self, parts: Parts) -> torch.Tensor:
        return parts["weight_scale"]

    def stock_scheme(self, scheme: Scheme) -> Scheme:
        return replace(scheme, format=AffinePackQuantized(self.zeros and "packed"))

    def holds(self, scheme: Scheme, source: Scheme) -> bool:
        return scheme == source or (
            isinstance(source.format, AffineFormat) and scheme == source.format.stock_scheme(source)
        )

    def recode(self, suffix: str, parts: Parts, shape: Shape, scheme: Scheme, source: Scheme) -> torch.Tensor:
        assert isinstance(source.format, AffineFormat)
        if scheme == source:
            return parts[suffix]
        if suffix == "weight_shape":
            return torch.tensor(shape)
        if suffix == "weight_scale":
            return source.format.group_scales(parts)
        codes = source.format.codes(parts)
        if suffix == "weight_packed":
            return _pack(codes, scheme.bits)
        return _pack(source.format.zero_points(parts, codes).T, scheme.bits).T
