"""AWQ's `gemm` packing: 4-bit codes with zero points. A word holds eight outputs of one input, the even ones first."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from m3q.configs.quantization import AWQ, AWQ_PACKING
from m3q.formats import bitstream, integer
from m3q.formats.affine import AffineFormat
from m3q.formats.base import Parts, Sampler, Scheme, Shape, Specs, TensorSpec, has_dtype
from m3q.formats.pack_quantized import AffinePackQuantized

_BITS, _PER_WORD = 4, 8


def _unpack(words: torch.Tensor) -> torch.Tensor:
    """I32 `[..., n / 8]` to U8 `[..., n]`."""
    return bitstream.unpack(words, _BITS).unflatten(-1, (-1, 2, 4)).transpose(-1, -2).flatten(-3)


@dataclass(frozen=True)
class Awq(AffineFormat):
    is_declared: bool = field(default=False, compare=False)

    name = "AWQ"
    suffixes = ("qweight", "scales", "qzeros")
    bit_widths = (_BITS,)
    dialects = (AWQ,)

    def configured(self, section: Mapping[str, Any]) -> "Awq":
        return Awq(section.get("quant_method") == AWQ or section.get("packing_format") == AWQ_PACKING)

    def claims(self, specs: Specs) -> bool:
        """GPTQ has the same names, and as many columns of words as of scales. With a part lost, the config decides."""
        words, scales = (spec.shape[-1] if (spec := specs.get(key)) and spec.shape else 0 for key in self.suffixes[:2])
        if words and scales in (words, words * _PER_WORD):
            return scales != words
        return self.is_declared and not specs.keys().isdisjoint(self.suffixes)

    def scheme_of(self, shape: Shape, specs: Specs) -> Scheme:
        groups = spec.shape[0] if (spec := specs.get("scales")) and spec.shape else 1
        return Scheme(self, _BITS, integer.group_size_of(shape[-1], groups))

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        rows, columns = shape
        groups = columns // scheme.group_size
        return {
            "qweight": TensorSpec("I32", (columns, rows // _PER_WORD)),
            "scales": TensorSpec("BF16" if has_dtype(found, "scales", "BF16") else "F16", (groups, rows)),
            "qzeros": TensorSpec("I32", (groups, rows // _PER_WORD)),
        }

    def axes(self, suffix: str) -> tuple[int | None, int | None]:
        return 1, 0

    def codes(self, parts: Parts) -> torch.Tensor:
        return _unpack(parts["qweight"]).T.contiguous()

    def zero_points(self, parts: Parts, codes: torch.Tensor) -> torch.Tensor:
        return _unpack(parts["qzeros"]).T

    def group_scales(self, parts: Parts) -> torch.Tensor:
        return parts["scales"].T

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        """One input of up to 128 outputs, since those are what lie side by side."""
        rows = sampler.shape[0]
        count = min(rows, 128)
        spots = [(row // count * count, column) for row, column in sampler.spots]
        groups = [column // scheme.group_size * rows + row for row, column in spots]
        codes, zero_points = (
            _unpack(sampler.read(suffix, [start // _PER_WORD for start in starts], count // _PER_WORD)).float()
            for suffix, starts in (("qweight", [column * rows + row for row, column in spots]), ("qzeros", groups))
        )
        return (codes - zero_points) * sampler.read("scales", groups, count)

    def stock_scheme(self, scheme: Scheme) -> Scheme:
        return replace(scheme, format=AffinePackQuantized())
