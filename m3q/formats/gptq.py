"""GPTQ's packing. m3q writes version 1, symmetric, as auto-round does under `auto_round:auto_gptq`.

Version 1 stores each zero point less one, and version 2 the zero point itself.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import torch

from m3q.errors import InputError
from m3q.formats import affine, bitstream
from m3q.formats.affine import REORDERED, AffineFormat
from m3q.formats.base import ALL, WHOLE_ROW, Estimates, Format, Parts, Sampler, Scheme, Shape, Specs, TensorSpec
from m3q.formats.faults import group_fault
from m3q.formats.integer import IntegerFormat
from m3q.formats.pack_quantized import AffinePackQuantized, PackQuantized

UNSHIFTED_ZEROS = (
    "holds the zero point of one version of GPTQ, and config.json names the other, so some loaders decode every "
    "weight one step off. Run `m3q convert --target vllm-native`."
)
ASYMMETRIC_ZEROS = (
    "holds zero points that are not the symmetric one, though config.json does not have sym: false. "
    "Restore the checkpoint's own config.json, or export it again."
)
VERSION_2_PACKINGS = ("auto_round", "auto_round:gptqmodel")  # by auto-round's names
# By group size and bit width: the squared error on Gaussians of variance one, with the tuner's search for scales.
_GAUSSIAN_ERRORS = {
    32: {2: 0.112, 3: 0.0265, 4: 0.00662, 5: 0.00163, 6: 0.000396, 8: 0.0000238},
    64: {2: 0.127, 3: 0.0314, 4: 0.00813, 5: 0.00207, 6: 0.000513, 8: 0.0000314},
    128: {2: 0.135, 3: 0.0345, 4: 0.00926, 5: 0.00243, 6: 0.000618, 8: 0.0000384},
}


def _zero_blocks(rows: int) -> int:
    """`qzeros` holds zero points in whole blocks of 32 rows. A vocabulary may leave the last one part empty."""
    return -(-rows // 32)


def symmetric_zeros(shape: Shape, scheme: Scheme, device: torch.device | None = None, *, less: int = 1) -> torch.Tensor:
    """`qzeros` for the zero point 2^(bits - 1). Version 1 of the format stores each zero point less one."""
    zeros = torch.full((1, 32), 2 ** (scheme.bits - 1) - less, dtype=torch.uint8, device=device)
    return bitstream.pack(zeros, scheme.bits).repeat(shape[1] // scheme.group_size, _zero_blocks(shape[0]))


_cached_zeros = lru_cache(maxsize=32)(symmetric_zeros)  # only to compare with


@dataclass(frozen=True)
class _GptqPacking(Format):
    version: int = field(default=1, compare=False)
    is_declared_reordered: bool = field(default=False, compare=False)

    suffixes = ("qweight", "scales", "qzeros", "g_idx")

    def claims(self, specs: Specs) -> bool:
        return bool({"qweight", "qzeros", "scales"} & specs.keys())

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        rows, columns = shape
        groups = columns // scheme.group_size
        return {
            "qweight": TensorSpec("I32", (columns * scheme.bits // 32, rows)),
            "qzeros": TensorSpec("I32", (groups, _zero_blocks(rows) * scheme.bits)),
            "scales": TensorSpec("F16", (groups, rows)),
        } | ({"g_idx": TensorSpec("I32", (columns,))} if "g_idx" in found else {})

    def declared_suffixes(self, scheme: Scheme) -> tuple[str, ...]:
        return ("g_idx",) if self.is_declared_reordered else ()

    def axes(self, suffix: str) -> tuple[int | None, int | None]:
        return (None, 0) if suffix == "g_idx" else (1, 0)

    def shard(self, suffix: str, part: torch.Tensor, shape: Shape, rows: slice, columns: slice = ALL) -> torch.Tensor:
        if suffix == "qzeros":
            start, stop, _ = rows.indices(shape[0])
            shape, rows = (_zero_blocks(shape[0]), shape[1]), slice(start // 32, _zero_blocks(stop))
        return super().shard(suffix, part, shape, rows, columns)

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        """One word of each of 32 outputs, since those are what lie side by side. Zero points change sizes little."""
        rows, bits = sampler.shape[0], scheme.bits
        count = min(rows, 32)
        spots = [(row // count * count, column) for row, column in sampler.spots]
        words = sampler.read("qweight", [column * bits // 32 * rows + row for row, column in spots], count)
        scales = sampler.read("scales", [column // scheme.group_size * rows + row for row, column in spots], count)
        codes = (words.unsqueeze(-1) >> torch.arange(0, 33 - bits, bits)) & (2**bits - 1)
        return ((codes - 2 ** (bits - 1)) * scales.float().unsqueeze(-1)).flatten(-2)

    def codes(self, parts: Parts) -> torch.Tensor:
        return bitstream.unpack(parts["qweight"].T, _bits(parts))

    def zero_points(self, parts: Parts, codes: torch.Tensor) -> torch.Tensor:
        words, bits = parts["qzeros"], _bits(parts)
        if self.version == 2:
            points = bitstream.unpack(words, bits)
        elif 32 % bits:
            points = (bitstream.unpack(words, bits) + 1) & (2**bits - 1)
        else:  # exporters subtract from whole words, where a zero point of 0 borrows from its neighbour
            points = bitstream.unpack(words + (2**32 - 1) // (2**bits - 1), bits)
        points = points.T[: len(codes)]

        # Weights average zero, so codes average their zero point, to within a few standard errors.
        offsets = codes.mean(1, dtype=torch.float32) - points.mean(1, dtype=torch.float32)
        spread, mean = (value.item() for value in torch.std_mean(offsets))
        if abs(mean - (1 if self.version == 2 else -1)) < 0.25 and spread / len(codes) ** 0.5 < 0.2:
            raise InputError(
                f"The zero points lie one step off the codes, as when GPTQ version {3 - self.version} is labelled "
                f"version {self.version}. Correct checkpoint_format in config.json (gptq or gptq_v2)."
            )
        return points


def _bits(parts: Parts) -> int:
    return parts["qzeros"].shape[1] // _zero_blocks(parts["scales"].shape[1])


@dataclass(frozen=True)
class Gptq(_GptqPacking, IntegerFormat):
    is_declared_symmetric: bool = field(default=False, compare=False)

    name, key = "GPTQ", "int"
    is_transposed = True
    unloaded_suffixes = ("qzeros", "g_idx")
    mendable_faults = (UNSHIFTED_ZEROS,)

    def configured(self, section: Mapping[str, Any]) -> Format:
        """The headers do not show the version, nor whether the zero points vary."""
        is_version_2 = section.get("packing_format") in VERSION_2_PACKINGS or "gptq_v2" in (
            section.get("checkpoint_format"),
            section.get("format"),
        )
        tables = (table for key in ("dynamic", "extra_config") if isinstance(table := section.get(key), Mapping))
        entries = [section, *(entry for table in tables for entry in table.values() if isinstance(entry, Mapping))]
        said, version = {bool(entry["sym"]) for entry in entries if "sym" in entry}, 2 if is_version_2 else 1
        orders = {bool(entry["desc_act"]) for entry in entries if "desc_act" in entry}
        is_reordered = orders == {True} and section.get("group_size") != WHOLE_ROW
        return AsymmetricGptq(version, is_reordered) if False in said else Gptq(version, is_reordered, bool(said))

    def constant_part(self, shape: Shape, scheme: Scheme) -> torch.Tensor:
        return symmetric_zeros(shape, scheme)

    def stock_scheme(self, scheme: Scheme) -> Scheme:
        """vLLM reads `gptq` at 4 and 8 bits only, and with one width for all of a model's experts."""
        return replace(scheme, format=PackQuantized())

    def estimates(self, scheme: Scheme) -> Estimates | None:
        error = _GAUSSIAN_ERRORS.get(scheme.group_size, {}).get(scheme.bits)
        return Estimates(error) if error else None

    def needs_recoding(self, first_byte: Callable[[str], int | None], scheme: Scheme) -> bool:
        return (first_byte("qzeros") or 0) % 2**scheme.bits == 2 ** (scheme.bits - 1)

    def decode(self, parts: Parts) -> torch.Tensor:
        codes, bits = self.codes(parts), _bits(parts)
        stored, middle = bitstream.unpack(parts["qzeros"], bits)[:, : len(codes)], 2 ** (bits - 1)
        # Some exporters store one version's symmetric zero point under the other's name.
        if (stored == middle - 1).all() or (stored == middle).all():
            zero_points = codes.new_full((), middle)
        elif self.is_declared_symmetric:
            raise InputError(
                "The zero points are not the symmetric one, though config.json has sym: true, so the weights' values "
                "cannot be told. Restore the checkpoint's own config.json, or export it again."
            )
        else:
            zero_points = self.zero_points(parts, codes)
        return affine.decode(codes, zero_points, parts["scales"].T, parts.get("g_idx"))

    def part_fault(self, suffix: str, part: torch.Tensor, shape: Shape, scheme: Scheme) -> str | None:
        if suffix == "g_idx":
            return None if affine.is_in_order(part, scheme.group_size) else REORDERED
        if suffix != "qzeros":
            return super().part_fault(suffix, part, shape, scheme)
        if torch.equal(part, _cached_zeros(shape, scheme, part.device, less=2 - self.version)):
            return None
        is_other_versions = torch.equal(part, _cached_zeros(shape, scheme, part.device, less=self.version - 1))
        return UNSHIFTED_ZEROS if is_other_versions else ASYMMETRIC_ZEROS

    def faults(self, parts: Parts, shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        found = {key: self.part_fault(key, parts[key], shape, scheme) for key in ("qzeros", "g_idx") if key in parts}
        if found.get("g_idx"):
            return found | {"g_idx": affine.reordering_fault(parts["g_idx"], scheme.group_size)}
        if found["qzeros"] == ASYMMETRIC_ZEROS:  # no server takes it, and `decode` may not
            return found
        return found | {"scales": group_fault(parts, "scales", self.decode, 2 ** (scheme.bits - 1), is_signed=True)}


@dataclass(frozen=True)
class AsymmetricGptq(_GptqPacking, AffineFormat):
    name = "asymmetric GPTQ"
    bit_widths = Gptq.dense_bit_widths
    order_suffix = "g_idx"

    def scheme_of(self, shape: Shape, specs: Specs) -> Scheme:
        return replace(Gptq().scheme_of(shape, specs), format=self)

    def group_scales(self, parts: Parts) -> torch.Tensor:
        return parts["scales"].T

    def stock_scheme(self, scheme: Scheme) -> Scheme:
        """vLLM takes zero points from compressed-tensors, and not from `gptq`."""
        return replace(scheme, format=AffinePackQuantized())
