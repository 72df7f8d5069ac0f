"""Compare a layer's decoded weights with the source's, allowing for rounding, moved scales and pruned experts."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from m3q.convert.verify import rescaling
from m3q.convert.verify.findings import Findings
from m3q.convert.verify.pruning import kept_experts
from m3q.convert.verify.rescaling import ROUNDING_ERROR, Fit, NormScales, fed_matrix, feeding_norm
from m3q.errors import with_count
from m3q.formats.table import PLAIN
from m3q.models.model import Model
from m3q.models.roles import DOWN, GATE, UP, Kind, Role
from m3q.quantize.tolerance import LARGEST_ERROR, largest_error, plain_rounding_explains, relative_error

_WAY_OUT = "Make it again, or check that this is its source."


class _Fault(NamedTuple):
    role: Role
    error: float = 0.0
    limit: float = 0.0
    missed_norm: Role | None = None  # if that one's scales were not moved into it


@dataclass
class LayerComparison:
    model: Model
    source: Model
    once_rounded: Collection[Kind]  # what may differ though it is unquantized
    moved: dict[Role | None, NormScales] = field(default_factory=dict)  # by the norm that they came from
    kept: list[int] | None = None  # the source's number for each expert, if some were pruned

    def run(self, roles: Sequence[Role], findings: Findings) -> None:
        """`roles` are those of one layer, or those outside the layers."""
        for norm in dict.fromkeys(filter(None, map(feeding_norm, roles))):
            with findings.catching():
                self._find_moved_scales(norm)
        layer, architecture = roles[0].layer, self.model.architecture
        if layer in architecture.moe_layers and architecture.experts < self.source.architecture.experts:
            with findings.catching():
                scales = self.moved.get(Role(Kind.NORM, "post_attention", layer))
                self.kept = kept_experts(self.model, self.source, layer, scales.columns if scales else None)
            roles = roles if self.kept else [role for role in roles if role.kind not in (Kind.EXPERT, Kind.ROUTER)]

        faults: list[_Fault] = []
        for unit in self._units([role for role in roles if role not in self.moved]):
            with findings.catching():
                found = [fault for role in unit if (fault := self._fault(role))]
                faults += [] if found and unit[1:] and self._is_rescaled(*unit) else found
        findings.problems += self._messages(faults)

    def _find_moved_scales(self, norm: Role) -> None:
        found, wanted = self._weights(norm)
        if not torch.equal(found, wanted.to(found.dtype)) and (
            scales := NormScales.between(found, wanted, self.model.family.norm_offset)
        ):
            self.moved[norm] = scales

    def _units(self, roles: Sequence[Role]) -> list[tuple[Role, ...]]:
        """Each weight alone, or a matrix with the one that it feeds and any bias of its own."""
        units = {role: [role] for role in roles}
        for role in roles:
            if fed := fed_matrix(role, self.model.architecture):
                units[role] += units.pop(fed) + units.pop(role._replace(kind=Kind.BIAS), [])
        return [tuple(unit) for unit in units.values()]

    def _in_source(self, role: Role) -> Role:
        return role._replace(expert=self.kept[role.expert]) if self.kept and role.expert is not None else role

    def _weights(self, role: Role) -> tuple[torch.Tensor, torch.Tensor]:
        wanted = self.source.weight(self._in_source(role))
        return self.model.weight(role), wanted[self.kept] if self.kept and role.kind is Kind.ROUTER else wanted

    def _fault(self, role: Role) -> _Fault | None:
        found, wanted = self._weights(role)
        if feeding_norm(role) in self.moved:
            return self._fault_after_norm(role, found, wanted)
        limit = self._error_limit(role)
        error = relative_error(found, wanted if limit else wanted.to(found.dtype))
        is_near = error <= limit or (limit and plain_rounding_explains(error, wanted, self.model.stored(role).scheme))
        return None if is_near else _Fault(role, error, limit)

    def _fault_after_norm(self, role: Role, found: torch.Tensor, wanted: torch.Tensor) -> _Fault | None:
        """A small change of the norm hides in a quantized matrix's error, so it must also be the better fit."""
        scales = self.moved[norm := feeding_norm(role)]
        fit, unscaled = Fit.of(found, wanted, scales.columns), Fit.of(found, wanted)
        limit = self._error_limit(role, is_rescaled=True) + scales.error
        is_untouched = found.any() and torch.equal(found, wanted.to(found.dtype))
        is_worse = not (fit.has_its_size and fit.is_as_near_as(unscaled, found.numel()))
        if is_untouched or (is_worse and unscaled.error <= limit):
            return _Fault(role, missed_norm=norm)
        return _Fault(role, fit.error, limit) if fit.error > limit else None

    def _is_rescaled(self, first: Role, fed: Role, bias: Role | None = None) -> bool:
        """Whether the rows of the first were multiplied by scales, and the columns of the second divided by them."""
        found, wanted = self._weights(first)
        scales = self.moved.get(feeding_norm(first))
        rows = rescaling.row_scales(found, wanted * scales.columns if scales else wanted)
        wanted = wanted * rows.unsqueeze(1)
        if scales and self._fault_after_norm(first, found, wanted):
            return False
        limit = self._error_limit(first, is_rescaled=True)
        if not scales and relative_error(found, wanted) > limit:
            return False
        if bias:  # the scales are known no better than the matrix that they were read from
            found, wanted = self._weights(bias)
            if relative_error(found, wanted * rows) > limit / 10 + ROUNDING_ERROR:
                return False
        found, wanted = self._weights(fed)
        columns = rescaling.over_query_heads(rows, self.model.architecture) if fed.kind is Kind.ATTENTION else rows
        fit = Fit.of(found, wanted, 1 / columns)
        # An unquantized matrix after a quantized one also bears the doubt in those scales.
        is_near = fit.error <= max(self._error_limit(fed, is_rescaled=True), limit / 10)
        return is_near and fit.has_its_size and fit.error < Fit.of(found, wanted).error

    def _error_limit(self, role: Role, *, is_rescaled: bool = False) -> float:
        scheme, before = self.model.stored(role).scheme, self.source.stored(self._in_source(role)).scheme
        if scheme == PLAIN:
            if role.kind in self.once_rounded and not before.format.is_coarse:
                return LARGEST_ERROR[8 if role.kind is Kind.EMBEDDING else 2]
            # m3q decodes FP8 to BF16, and another tool may have decoded it to F16.
            is_decoded_otherwise = before != PLAIN and self.model.unquantized(role).spec.dtype != "BF16"
            return ROUNDING_ERROR if is_rescaled or is_decoded_otherwise else 0
        if scheme.format.holds(scheme, before) and not is_rescaled:
            return scheme.format.recode_error
        parts = (GATE, UP) if role.kind is Kind.EXPERT and role.part == DOWN else ()
        return largest_error(scheme, fed_by=(self.model.stored(role._replace(part=part)).scheme for part in parts))

    def _messages(self, faults: Sequence[_Fault]) -> Iterator[str]:
        name_of = self.model.module_name
        for norm in dict.fromkeys(fault.missed_norm for fault in faults if fault.missed_norm):
            missed = [fault.role for fault in faults if fault.missed_norm == norm]
            names = [name_of(role) + " (the router)" * (role.kind is Kind.ROUTER) for role in missed]
            yield (
                f"{name_of(norm)} differs from the source's, and {with_count(names)} was not rescaled to match. "
                f"Scales that are moved out of a norm must go into all that it feeds. {_WAY_OUT}"
            )
        for role, error, limit, _ in (fault for fault in faults if not fault.missed_norm):
            scheme = self.model.stored(role).scheme
            expected = f"at most {limit:.2g} is usual for {scheme}" if limit else "they should be equal"
            yield (
                f"{name_of(role)} differs from the source's, by a relative squared error of {error:.2g}; "
                f"{expected}. {_WAY_OUT}"
            )
