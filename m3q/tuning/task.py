"""What an engine is asked to do for one layer, and what it reports."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from m3q.configs.scheme import PLAIN, Scheme
from m3q.models.layer import Dispatch, Expert, Layer
from m3q.models.roles import DOWN, GATE_UP, Kind, Role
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
    """One entry for each expert, in the fields that the engine can fill. docs/formats.md defines them."""

    tokens: list[int] = field(default_factory=list)
    weight_error: list[float] = field(default_factory=list)
    output_error: list[float] = field(default_factory=list)
    output_error_before_descent: list[float] = field(default_factory=list)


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
