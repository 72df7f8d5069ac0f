"""GPTQ v1 packing, as auto-round writes it under `auto_round:auto_gptq`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import torch

from m3q.errors import InputError
from m3q.formats import bitstream, integer
from m3q.formats.base import ALL, Estimates, Parts, Sampler, Scheme, Shape, Specs, TensorSpec
from m3q.formats.faults import group_fault
from m3q.formats.integer import IntegerFormat
from m3q.formats.pack_quantized import PackQuantized

UNSHIFTED_ZEROS = (
    "holds the zero point itself, where config.json's GPTQ version 1 holds it less one, so some loaders decode every "
    "weight one step off. Run `m3q convert --target vllm-native`."
)
ASYMMETRIC_ZEROS = "holds zero points that are not the symmetric one. Quantize symmetrically."
REORDERED = "reorders the inputs, which vLLM no longer does. Quantize without desc_act."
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
class Gptq(IntegerFormat):
    is_symmetric: bool | None = field(default=None, compare=False)  # as the config says, if it does

    name, key = "GPTQ", "int"
    suffixes = ("qweight", "scales", "qzeros", "g_idx")
    is_transposed = True
    unloaded_suffixes = ("qzeros", "g_idx")
    mendable_faults = (UNSHIFTED_ZEROS,)

    def configured(self, section: Mapping[str, Any]) -> "Gptq":
        # These have GPTQ's names and shapes, with other zero points or another order of codes.
        packing, revision = (section.get(key) for key in ("packing_format", "checkpoint_format"))
        if (isinstance(packing, str) and "gptq" not in packing) or revision == "gptq_v2":
            raise InputError(
                f"config.json says that the weights are packed as {packing or revision}, which m3q does not read. "
                "Export them as auto_round:auto_gptq, or start from the unquantized model."
            )
        tables = (table for key in ("dynamic", "extra_config") if isinstance(table := section.get(key), Mapping))
        entries = [section, *(entry for table in tables for entry in table.values() if isinstance(entry, Mapping))]
        said = {bool(entry["sym"]) for entry in entries if "sym" in entry}
        return Gptq(said.pop() if len(said) == 1 else None)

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

    def axes(self, suffix: str) -> tuple[int | None, int | None]:
        return (None, 0) if suffix == "g_idx" else (1, 0)

    def shard(self, suffix: str, part: torch.Tensor, shape: Shape, rows: slice, columns: slice = ALL) -> torch.Tensor:
        if suffix == "qzeros":
            start, stop, _ = rows.indices(shape[0])
            shape, rows = (_zero_blocks(shape[0]), shape[1]), slice(start // 32, _zero_blocks(stop))
        return super().shard(suffix, part, shape, rows, columns)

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
        scales = parts["scales"].T
        bits = parts["qzeros"].shape[1] // _zero_blocks(len(scales))
        codes, middle = bitstream.unpack(parts["qweight"].T, bits), 2 ** (bits - 1)
        zero_points = bitstream.unpack(parts["qzeros"], bits).T[: len(scales)].float() + 1
        if self.is_symmetric is not False and bool((zero_points == middle + 1).all()):
            zero_points -= 1  # some exporters store version 2's zero points under version 1's name
        if not (zero_points == middle).all():
            self._require_version_1(codes, zero_points)
        if "g_idx" in parts:  # each input names its group
            group = parts["g_idx"].clamp(0, scales.shape[1] - 1)
            return (codes - zero_points[:, group]) * scales[:, group]
        centred = codes.unflatten(-1, (scales.shape[1], -1)) - zero_points.unsqueeze(-1)
        return integer.decode(centred.flatten(-2), scales)

    def _require_version_1(self, codes: torch.Tensor, zero_points: torch.Tensor) -> None:
        if self.is_symmetric:
            raise InputError(
                "The zero points are not the symmetric one, though config.json has sym: true, so the weights' values "
                "cannot be told. Restore the checkpoint's own config.json, or export it again."
            )
        # Weights average zero, so codes average their zero point, to within a few standard errors.
        spread, mean = (value.item() for value in torch.std_mean(codes.float().mean(1) - zero_points.mean(1)))
        if abs(mean + 1) < 0.25 and spread / len(codes) ** 0.5 < 0.2:
            raise InputError(
                "The zero points lie one step above the codes, as when GPTQ version 2 is labelled version 1. "
                "Export the checkpoint again as version 1, or start from the unquantized model."
            )

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        """One word of each of 32 outputs, since those are what lie side by side. Zero points change sizes little."""
        rows, bits = sampler.shape[0], scheme.bits
        count = min(rows, 32)
        spots = [(row // count * count, column) for row, column in sampler.spots]
        words = sampler.read("qweight", [column * bits // 32 * rows + row for row, column in spots], count)
        scales = sampler.read("scales", [column // scheme.group_size * rows + row for row, column in spots], count)
        codes = (words.unsqueeze(-1) >> torch.arange(0, 33 - bits, bits)) & (2**bits - 1)
        return ((codes - 2 ** (bits - 1)) * scales.float().unsqueeze(-1)).flatten(-2)

    def part_fault(self, suffix: str, part: torch.Tensor, shape: Shape, scheme: Scheme) -> str | None:
        if suffix == "g_idx":
            in_order = torch.arange(len(part), dtype=part.dtype, device=part.device) // scheme.group_size
            return None if torch.equal(part, in_order) else REORDERED
        if suffix != "qzeros":
            return super().part_fault(suffix, part, shape, scheme)
        if torch.equal(part, _cached_zeros(shape, scheme, part.device)):
            return None
        is_unshifted = torch.equal(part, _cached_zeros(shape, scheme, part.device, less=0))
        return UNSHIFTED_ZEROS if is_unshifted and self.is_symmetric is not False else ASYMMETRIC_ZEROS

    def faults(self, parts: Parts, shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        found = {key: self.part_fault(key, parts[key], shape, scheme) for key in ("qzeros", "g_idx") if key in parts}
        if found["qzeros"] == ASYMMETRIC_ZEROS:  # no server takes it, and `decode` may not
            return found
        return found | {"scales": group_fault(parts, "scales", self.decode, 2 ** (scheme.bits - 1), is_signed=True)}
