"""Scales that AWQ, SmoothQuant and their like move between neighbouring weights, leaving the model's function alone.

A norm's gain is divided by them and the columns of all that it feeds are multiplied. Or the rows of v or up are
divided, and the columns of o or down multiplied.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from m3q.models.architecture import Architecture
from m3q.models.roles import DOWN, GATE, UP, Kind, Role

ROUNDING_ERROR = 1e-4  # relative and squared: of a product that was rounded to BF16 a few times
_PIECE = 1 << 22


def feeding_norm(role: Role) -> Role | None:
    """The norm whose output is this matrix's input."""
    if role.kind is Kind.HEAD:
        return Role(Kind.NORM, "final")
    if role.kind in (Kind.ATTENTION, Kind.INDEXER) and role.part in ("q", "k", "v"):
        return Role(Kind.NORM, "input", role.layer)
    if role.part in (GATE, UP) or (role.kind, role.part) == (Kind.ROUTER, "weight"):
        return Role(Kind.NORM, "post_attention", role.layer)
    return None


def fed_matrix(role: Role, architecture: Architecture) -> Role | None:
    """The matrix whose input is linear in this one's output. M3 clamps up's and adds one, so no scale can pass."""
    if (role.kind, role.part) == (Kind.ATTENTION, "v"):
        return role._replace(part="o")
    return role._replace(part=DOWN) if role.part == UP and architecture.activation.is_linear_in_up else None


class NormScales(NamedTuple):
    columns: torch.Tensor  # what the matrices that the norm feeds must have been multiplied by
    error: float  # relative and squared, from the rounding of the new gain

    @classmethod
    def between(cls, found: torch.Tensor, source: torch.Tensor, offset: float) -> "NormScales | None":
        """A gain is `offset` plus the stored weight. None if one became zero, which no scale undoes."""
        gain, before = found.double() + offset, source.double() + offset
        if ((gain == 0) & (before != 0)).any():
            return None
        columns = torch.where(gain == 0, 1, before / gain)
        doubt = torch.finfo(found.dtype).eps * torch.where(gain == 0, 0, found / gain)
        return cls(columns, ((doubt * columns).square().sum() / columns.square().sum().clamp_min(1e-300)).item())


def row_scales(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """What each row was multiplied by. Rounding disturbs the ratio of lengths less than a least-squares fit."""
    found, expected = found.float(), expected.float()
    ratios = (found.norm(dim=1) / expected.norm(dim=1)).copysign((found * expected).sum(1))
    return torch.where(ratios.isfinite() & (ratios != 0), ratios, 1).double()


def over_query_heads(scales: torch.Tensor, architecture: Architecture) -> torch.Tensor:
    """Spread the scales of v's rows over o's columns: several heads read each head of values."""
    by_head = scales.view(architecture.kv_heads, -1)
    return by_head.repeat_interleave(architecture.heads // architecture.kv_heads, dim=0).flatten()


@dataclass(frozen=True)
class Fit:
    """How near a matrix is to one that it may be a rounding of."""

    error: float  # relative and squared
    factor: float  # the multiple of the other that is nearest
    residual: float  # the share of its squares that this multiple leaves

    @classmethod
    def of(cls, found: torch.Tensor, source: torch.Tensor, columns: torch.Tensor | None = None) -> "Fit":
        sums, rows = torch.zeros(3, dtype=torch.float64), max(_PIECE // source.shape[1], 1)
        for ours, theirs in zip(found.split(rows), source.split(rows), strict=True):
            ours, theirs = ours.double(), theirs.double() if columns is None else theirs * columns
            sums += torch.stack([ours.square().sum(), (ours * theirs).sum(), theirs.square().sum()])
        own, shared, whole = sums.tolist()
        if not own or not whole:
            return cls(1.0 if whole else own, 1.0, 0.0)
        return cls(max(own - 2 * shared + whole, 0) / whole, shared / whole, max(1 - shared**2 / (own * whole), 0))

    @property
    def has_its_size(self) -> bool:
        """Rounding and clipping shrink a matrix by about as much as they disturb it."""
        return abs(self.factor - 1) <= 0.03 + 3 * self.residual

    def is_as_near_as(self, other: "Fit", weights: int) -> bool:
        """In direction alone, and to within six standard errors of a matrix of so many weights."""
        return self.residual <= other.residual * (1.001 + 36 / weights) + ROUNDING_ERROR / 10
