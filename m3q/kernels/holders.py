"""How a rank holds quantized matrices in memory, and which back ends multiply them. `holder_type` decides.

A format needs a holder only to feed a kernel of its own. Without one, it is held by `EncodedHolder`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch

from m3q.formats.base import Scheme, Shape
from m3q.formats.faults import DAMAGED, ONLY_ZEROS
from m3q.formats.integer import IntegerFormat
from m3q.formats.plain import Plain
from m3q.formats.table import plugin_formats
from m3q.formats.trellis.format import Trellis
from m3q.kernels.layers import DENSE_BACKENDS, INTEGER_BACKENDS, TRELLIS_BACKENDS, PackedExperts, PackedLinear
from m3q.kernels.packed import PackedMatrices, TrellisMatrices
from m3q.kernels.tiles import STEP_COLUMNS
from m3q.models.activation import Activation


@dataclass(frozen=True, eq=False)
class WeightShard:
    """The block of one matrix that a rank keeps."""

    whole_shape: Shape
    scheme: Scheme
    rows: slice
    columns: slice

    @classmethod
    def whole(cls, shape: Shape, scheme: Scheme) -> "WeightShard":
        return cls(shape, scheme, slice(0, shape[0]), slice(0, shape[1]))

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def cut(self, suffix: str, part: torch.Tensor) -> torch.Tensor:
        """Return a view of what this block needs of one of the whole matrix's parts."""
        return self.scheme.format.shard(suffix, part, self.whole_shape, self.rows, self.columns)


Stack = Sequence[WeightShard]  # shards of one bit width that are multiplied as one matrix, such as gate above up


class Holder(ABC):
    """Memory for stacks of one shape: a linear layer's single one, or one for each expert. It fills part by part."""

    backends: Sequence[str] = ("torch",)  # that can run `matrices`, fastest first
    matrices: Any

    def __init__(self, stacks: Sequence[Stack], dtype: torch.dtype, device: torch.device) -> None:
        self.rows, self.columns = sum(shard.shape[0] for shard in stacks[0]), stacks[0][0].shape[1]
        self.dtype, self.device = dtype, device
        self._places: dict[WeightShard, tuple[int, slice]] = {}  # each shard's stack, and its rows there
        for number, stack in enumerate(stacks):
            edges = pairwise(accumulate((shard.shape[0] for shard in stack), initial=0))
            self._places |= {shard: (number, slice(*ends)) for shard, ends in zip(stack, edges, strict=True)}
        self._allocate(stacks)

    @staticmethod
    def block(scheme: Scheme) -> tuple[int, int]:
        """The rows and columns of which a shard must have whole multiples."""
        return scheme.format.block(scheme)

    @abstractmethod
    def _allocate(self, stacks: Sequence[Stack]) -> None: ...

    @abstractmethod
    def put(self, shard: WeightShard, suffix: str, part: torch.Tensor) -> None:
        """Copy what the shard needs of one part of the whole matrix. The caller may reuse `part` afterwards."""

    def faults(self, shard: WeightShard) -> dict[str, str | None]:
        """By suffix, what is wrong with a complete shard, beyond what `Format.part_fault` finds in single parts."""
        return {}

    def linear(self, name: str) -> PackedLinear:
        """Turn the full holder into a layer. It may be repacked in place."""
        return PackedLinear(name, self.matrices, self.dtype, backends=self.backends)

    def experts(self, name: str, down: "Holder", local_of: list[int], activation: Activation) -> PackedExperts:
        """The same for routed experts, with this holder as their gate+up."""
        matrices = self.matrices, down.matrices
        return PackedExperts(name, *matrices, local_of, activation, self.dtype, backends=self.backends)


class PlainHolder(Holder):
    """One unquantized stack, in the activations' type. `matrices` is its tensor, which needs no back end."""

    def _allocate(self, stacks: Sequence[Stack]) -> None:
        self.matrices = torch.empty(self.rows, self.columns, dtype=self.dtype, device=self.device)

    def put(self, shard: WeightShard, suffix: str, part: torch.Tensor) -> None:
        self.matrices[self._places[shard][1]].copy_(shard.cut(suffix, part))


class IntegerHolder(Holder):
    """The codes and scales of symmetric integers, in one allocation for the packed kernels."""

    backends = INTEGER_BACKENDS

    @staticmethod
    def block(scheme: Scheme) -> tuple[int, int]:
        """Finer than the format's: zero points are dropped, and a group that is cut has its scale on both sides."""
        return 1, 32

    def _allocate(self, stacks: Sequence[Stack]) -> None:
        group_size = math.gcd(STEP_COLUMNS, self.columns, *(shard.scheme.group_size for shard in self._places))
        bit_widths = [stack[0].scheme.bits for stack in stacks]
        self.matrices = PackedMatrices((self.rows, self.columns), bit_widths, group_size, self.device)

    def put(self, shard: WeightShard, suffix: str, part: torch.Tensor) -> None:
        format, (number, rows) = shard.scheme.format, self._places[shard]
        assert isinstance(format, IntegerFormat)
        # A part is transposed only once it is on the device, where that is quick.
        if suffix == format.suffixes[0]:
            words = format.words({suffix: shard.cut(suffix, part).to(self.device)})
            self.matrices.words_of(number)[rows].copy_(words)
        elif suffix == format.suffixes[1]:
            self.matrices.scales[number, rows].copy_(self._scales(format, shard, suffix, part))

    def _scales(self, format: IntegerFormat, shard: WeightShard, suffix: str, part: torch.Tensor) -> torch.Tensor:
        """Return the shard's `[rows, groups]` scales, repeated where the holder's groups are smaller."""
        own_size, size = self.matrices.group_size, shard.scheme.group_size
        if own_size == size:
            return format.group_scales({suffix: shard.cut(suffix, part).to(self.device)})
        own_rows = format.shard(suffix, part, shard.whole_shape, shard.rows).to(self.device)
        starts = torch.arange(shard.columns.start, shard.columns.stop, own_size, device=self.device)
        return format.group_scales({suffix: own_rows})[:, starts // size]

    def linear(self, name: str) -> PackedLinear:
        return PackedLinear(name, self.matrices, self.dtype, backends=DENSE_BACKENDS)


class TrellisHolder(Holder):
    """Rings and scales, in one allocation for the trellis kernel. A stack has one vector of column scales."""

    backends = TRELLIS_BACKENDS

    def _allocate(self, stacks: Sequence[Stack]) -> None:
        format, bit_widths = stacks[0][0].scheme.format, [stack[0].scheme.bits for stack in stacks]
        assert isinstance(format, Trellis)
        self.matrices = TrellisMatrices((self.rows, self.columns), bit_widths, format.codebook, self.device)
        self._scaled_stacks: set[int] = set()
        self._disagreeing: set[WeightShard] = set()

    def put(self, shard: WeightShard, suffix: str, part: torch.Tensor) -> None:
        number, rows = self._places[shard]
        kept, given = getattr(self.matrices.weight(number).shard(rows), suffix), shard.cut(suffix, part)
        if suffix in Trellis.shared_suffixes:
            if number in self._scaled_stacks and not torch.equal(kept.float(), given.to(self.device).float()):
                self._disagreeing.add(shard)
            self._scaled_stacks.add(number)
        kept.copy_(given)

    def faults(self, shard: WeightShard) -> dict[str, str | None]:
        if shard in self._disagreeing:
            return {"column_scales": f"differs from that of the matrix that it is multiplied with as one. {DAMAGED}"}
        format, (number, rows) = shard.scheme.format, self._places[shard]
        return format.faults(format.encode(self.matrices.weight(number).shard(rows)), shard.shape, shard.scheme)

    def linear(self, name: str) -> PackedLinear:
        """The kernel is for routed experts only."""
        return PackedLinear(name, self.matrices, self.dtype, backends=Holder.backends)


class EncodedHolder(Holder):
    """Any format's sharded parts, as they are stored. The torch back end decodes them for every product."""

    def _allocate(self, stacks: Sequence[Stack]) -> None:
        self._stacks = stacks
        self._parts: dict[WeightShard, dict[str, torch.Tensor]] = {shard: {} for shard in self._places}

    @property
    def matrices(self) -> "EncodedHolder":
        return self

    def put(self, shard: WeightShard, suffix: str, part: torch.Tensor) -> None:
        kept = shard.cut(suffix, part).to(self.device, copy=True, memory_format=torch.contiguous_format)
        self._parts[shard][suffix] = kept

    def faults(self, shard: WeightShard) -> dict[str, str | None]:
        found = shard.scheme.format.faults(self._parts[shard], shard.shape, shard.scheme)
        harmless = None if shard.shape == shard.whole_shape else ONLY_ZEROS  # a rank may have only dead channels
        return {suffix: fault for suffix, fault in found.items() if fault != harmless}

    def decode(self, number: int) -> torch.Tensor:
        return torch.cat([shard.scheme.format.decode(self._parts[shard]) for shard in self._stacks[number]]).float()


_HOLDERS: tuple[tuple[type, type[Holder]], ...] = (
    (Plain, PlainHolder),
    (IntegerFormat, IntegerHolder),
    (Trellis, TrellisHolder),
)


def holder_type(scheme: Scheme) -> type[Holder] | None:
    """Return the holder for a scheme, or None for a format that m3q leaves to stock vLLM's kernels."""
    generic = EncodedHolder if scheme.format.key in plugin_formats() else None
    return next((holder for kind, holder in _HOLDERS if isinstance(scheme.format, kind)), generic)
