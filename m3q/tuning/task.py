"""What an engine is asked to do for one layer, and what it reports."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from m3q.configs.plan import Plan
from m3q.configs.scheme import Scheme
from m3q.formats.integer import QuantizedWeight
from m3q.models.layer import Layer
from m3q.models.roles import DOWN, GATE_UP, Kind, Role


@dataclass(frozen=True)
class LayerTask:
    layer: Layer
    plan: Plan
    # Takes each matrix as soon as it is done: unpacked, a layer's codes are too large to keep.
    emit: Callable[[Role, QuantizedWeight], None]
    seed: int

    def expert_schemes(self, number: int) -> dict[Role, Scheme]:
        """Gate+up, then down."""
        widths = self.plan.layers[self.layer.index]
        return {
            Role(Kind.EXPERT, part, self.layer.index, number): Scheme(bits[number], self.plan.group_size)
            for part, bits in ((GATE_UP, widths.gate_up), (DOWN, widths.down))
        }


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
