"""The trellis as a `Format`. docs/formats.md specifies its tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import torch

from m3q.errors import InputError
from m3q.formats.base import Estimates, Format, Parts, Sampler, Scheme, Shape, Specs, TensorSpec
from m3q.formats.faults import ONLY_ZEROS, peak_fault
from m3q.formats.quantizer import Quantized
from m3q.formats.trellis import weight as trellis
from m3q.formats.trellis.code import BIT_WIDTHS, CODEBOOKS, DEFAULT_CODEBOOK, RING_ROWS, code_for
from m3q.formats.trellis.weight import HADAMARD_SIZE, TrellisWeight

CODEBOOK_KEY = "trellis_codebook"  # in `quantization_config`
_CODEBOOK_BY_EFFORT = {"rtn": "octagon12", "fast": "octagon12", "standard": DEFAULT_CODEBOOK, "best": "octagon16"}
# The default codebook's squared error on Gaussians of variance one, for each of `BIT_WIDTHS`.
_GAUSSIAN_ERRORS = (0.1447, 0.0738, 0.0378, 0.0195, 0.0102, 0.0054, 0.00009)
_TUNING_TIME = 1.25  # times the integers', for an M3 layer on an H200
_STAGED_INPUTS = 80  # a task of the kernel for many tokens, which rotates its inputs into a copy
_TYPICAL_SUM = 110 * HADAMARD_SIZE**0.5  # of a Hadamard block's integers: a weight is about this times its two scales


@dataclass(frozen=True)
class Trellis(Format):
    declared_codebook: str | None = field(default=DEFAULT_CODEBOOK, compare=False)  # None if the config names none

    name, key = "trellis", "trellis"
    suffixes = ("rings", "row_scales", "column_scales")
    bit_widths, group_size = BIT_WIDTHS, 0
    shared_suffixes = ("column_scales",)
    batch_factor = 2  # the search is launched for a few tiles at a time
    gate_up_discount = 0.7  # measured on granite: 0.29 of gate+up's error stays, and 0.47 of down's

    @property
    def codebook(self) -> str:
        """Any other codebook decodes the same rings to noise, so none is assumed."""
        if self.declared_codebook is None:
            raise InputError(
                f"config.json has no {CODEBOOK_KEY}, which the weights need. Restore the checkpoint's own."
            )
        return self.declared_codebook

    def configured(self, section: Mapping[str, Any]) -> "Trellis":
        if (codebook := section.get(CODEBOOK_KEY)) not in (None, *CODEBOOKS):
            raise InputError(f"config.json has the {CODEBOOK_KEY} {codebook!r:.40}, which m3q lacks: upgrade m3q.")
        return Trellis(codebook)

    def settings(self) -> dict[str, Any]:
        return {CODEBOOK_KEY: self.codebook}

    def claims(self, specs: Specs) -> bool:
        return not specs.keys().isdisjoint(self.suffixes)

    def scheme_of(self, shape: Shape, specs: Specs) -> Scheme:
        if reason := trellis.obstacle(*shape):
            raise InputError(f"A matrix is stored as a trellis, but {reason}. Restore the checkpoint's config.json.")
        words = specs["rings"].shape[-1:] if "rings" in specs else ()
        bits = next((bits for bits in BIT_WIDTHS if words == (4 * bits,)), None)
        return Trellis(self.codebook).scheme(bits)

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        parts = trellis.layout(shape[0], shape[1], scheme.bits)
        return {suffix: TensorSpec.typed(*part) for suffix, part in parts.items()}

    def decode(self, parts: Parts) -> torch.Tensor:
        rings = parts["rings"]
        code = code_for(self.codebook, rings.shape[-1] / 4)
        return TrellisWeight(rings, parts["row_scales"], parts["column_scales"], code).decode()

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor:
        rows, columns = zip(*sampler.spots, strict=True)
        row_scales = sampler.read("row_scales", rows, 1).float()
        return row_scales * sampler.read("column_scales", columns, sampler.width).float() * _TYPICAL_SUM

    def faults(self, parts: Parts, shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        if any((found := super().faults(parts, shape, scheme)).values()):
            return found
        column_scales, largest = parts["column_scales"].float().abs(), parts["row_scales"].abs().max().item()
        return {
            "row_scales": peak_fault(largest * column_scales.median().item(), _TYPICAL_SUM),
            "column_scales": None if column_scales.any() else ONLY_ZEROS,
        }

    def block(self, scheme: Scheme) -> tuple[int, int]:
        return RING_ROWS, HADAMARD_SIZE

    def axes(self, suffix: str) -> tuple[int | None, int | None]:
        return {"row_scales": (0, None), "column_scales": (None, 0)}.get(suffix, (0, 1))

    def at_effort(self, effort: str) -> "Trellis":
        return Trellis(_CODEBOOK_BY_EFFORT[effort])

    def round_to_nearest(self, weight: torch.Tensor, scheme: Scheme, kernels: ModuleType | None = None) -> Quantized:
        """The nearest rings shrink a row by their squared error, which adds up where noise would cancel. Undo that."""
        (rounded,), exact = self.round_with_feedback([weight], [], [], [scheme], 1, kernels), weight.float()
        gains = (exact.square().sum(1) / (rounded.decode() * exact).sum(1)).nan_to_num(1).clamp(1 / 2, 2)
        return replace(rounded, row_scales=(rounded.row_scales * gains).to(rounded.row_scales.dtype))

    def round_with_feedback(
        self,
        weights: Sequence[torch.Tensor],
        hessians: Sequence[torch.Tensor],
        output_hessians: Sequence[torch.Tensor],
        schemes: Sequence[Scheme],
        row_blocks: int,
        kernels: ModuleType | None,
    ) -> Sequence[TrellisWeight]:
        from m3q.formats.trellis import encode, viterbi  # they load numba, which reading a checkpoint does not need

        search = kernels.search_rings if kernels else viterbi.cpu_search
        widths = [scheme.bits for scheme in schemes]
        return encode.quantize(
            weights, hessians, output_hessians, widths, codebook=self.codebook, row_blocks=row_blocks, search=search
        )

    def encode(self, weight: TrellisWeight) -> dict[str, torch.Tensor]:
        return {suffix: getattr(weight, suffix) for suffix in self.suffixes}

    def estimates(self, scheme: Scheme) -> Estimates:
        return Estimates(_GAUSSIAN_ERRORS[BIT_WIDTHS.index(scheme.bits)], _TUNING_TIME, _STAGED_INPUTS)

    def expected_errors(self, weight: torch.Tensor, sensitivity: torch.Tensor, kernels: ModuleType) -> torch.Tensor:
        """Rotated weights are Gaussian, so no search is needed to know their error."""
        energies = weight.float().square().mean(1, keepdim=True)
        return energies.new_tensor(_GAUSSIAN_ERRORS) * (sensitivity * energies).sum()
