"""What an engine is asked to do for one layer, and what it reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from m3q.configs.scheme import PLAIN, Scheme
from m3q.models.layer import Dispatch, Expert, Layer
from m3q.models.roles import DOWN, GATE_UP, Kind, Role
from m3q.ranks.team import Team
from m3q.tuning.grids import Rounded


@dataclass(frozen=True)
class LayerTask:
    layer: Layer
    scheme_of: Callable[[Role], Scheme]
    # Takes each matrix as soon as it is done: unpacked, a layer's codes are too large to keep.
    emit: Callable[[Role, Rounded], None]
    seed: int
    watch: Callable[[Dispatch, int, Expert], None] | None = None  # is shown each rounded expert and its layer's tokens

    def expert_schemes(self, number: int) -> dict[Role, Scheme]:
        """Gate+up, then down."""
        roles = (Role(Kind.EXPERT, part, self.layer.index, number) for part in (GATE_UP, DOWN))
        return {role: self.scheme_of(role) for role in roles}

    @property
    def dense_schemes(self) -> dict[Role, Scheme]:
        """Of the other matrices that are to be rounded."""
        return {role: scheme for role in self.layer.dense_linears if (scheme := self.scheme_of(role)) != PLAIN}

    def apply_expert(self, hidden: torch.Tensor, dispatch: Dispatch, number: int, rounded: Expert) -> None:
        if self.watch:
            self.watch(dispatch, number, rounded)
        self.layer.add_expert(hidden, dispatch, number, rounded)


@dataclass
class LayerReport:
    """docs/formats.md defines the fields."""

    tokens: list[int] = field(default_factory=list)
    errors: dict[int, dict[str, float]] = field(default_factory=dict)  # for each expert that this rank rounded

    def of_team(self, team: Team) -> dict[str, Any]:
        """A list for each field that the engine filled, with an entry for each expert."""
        errors = {number: entry for share in team.gathered(self.errors) for number, entry in share.items()}
        columns = {name: [errors[number][name] for number in sorted(errors)] for name in errors.get(0, ())}
        return ({"tokens": self.tokens} if self.tokens else {}) | columns


def weight_error(source: tuple[torch.Tensor, ...], rounded: tuple[torch.Tensor, ...]) -> float:
    """Squared error relative to the squared weights, over all of an expert's matrices."""
    error, whole = (
        torch.stack([torch.linalg.vector_norm(matrix, dtype=torch.float32) for matrix in matrices])
        .square()
        .sum()
        .item()
        for matrices in ([a - b for a, b in zip(source, rounded, strict=True)], source)
    )
    return error / whole if whole else 0.0
