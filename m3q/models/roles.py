"""What a tensor does in a model, whatever a checkpoint calls it."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    EMBEDDING = "embedding"
    HEAD = "head"
    NORM = "norm"
    ATTENTION = "attention"
    BIAS = "bias"  # of an attention projection
    INDEXER = "indexer"
    ROUTER = "router"
    EXPERT = "expert"
    SHARED_EXPERT = "shared_expert"
    DENSE_MLP = "dense_mlp"
    VISION = "vision"
    DRAFT = "draft"


# The matrices that --dense-bits applies to.
DENSE_KINDS = frozenset({Kind.ATTENTION, Kind.SHARED_EXPERT, Kind.DENSE_MLP})
# The two `[vocabulary, hidden]` matrices. Only m3q's plugin serves them quantized.
TABLE_KINDS = frozenset({Kind.EMBEDDING, Kind.HEAD})
# vLLM fuses the indexer's projections with q, k and v, so beside FP4 experts they take the same format.
MXFP8_KINDS = DENSE_KINDS | {Kind.INDEXER}
QUANTIZABLE_KINDS = MXFP8_KINDS | {Kind.EXPERT}

GATE, UP, DOWN = "gate", "up", "down"
GATE_UP = "gate_up"  # one matrix, gate rows first


class Role(NamedTuple):
    kind: Kind
    part: str = ""
    layer: int | None = None
    expert: int | None = None  # None for an EXPERT tensor means all of the layer's experts, stacked

    @property
    def is_bias(self) -> bool:
        """A bias is stored under its own name, with no `.weight` after it."""
        return self.kind is Kind.BIAS or (self.kind, self.part) == (Kind.ROUTER, "bias")
