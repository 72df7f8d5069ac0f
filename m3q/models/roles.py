"""What a tensor does in a model, whatever a checkpoint calls it."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    EMBEDDING = "embedding"
    HEAD = "head"
    NORM = "norm"
    ATTENTION = "attention"
    INDEXER = "indexer"
    ROUTER = "router"
    EXPERT = "expert"
    SHARED_EXPERT = "shared expert"
    DENSE_MLP = "dense MLP"
    VISION = "vision"
    DRAFT = "draft"


# The matrices that --dense-bits applies to.
DENSE_KINDS = frozenset({Kind.ATTENTION, Kind.SHARED_EXPERT, Kind.DENSE_MLP})

GATE, UP, DOWN = "gate", "up", "down"
GATE_UP = "gate_up"  # one matrix, gate rows first


class Role(NamedTuple):
    kind: Kind
    part: str = ""
    layer: int | None = None
    expert: int | None = None  # None for an EXPERT tensor means all of the layer's experts, stacked
