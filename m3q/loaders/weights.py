"""What vLLM's layers call to load, shard, count and multiply. It needs no vLLM, so it can be tested on any GPU."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch

from m3q.errors import InputError
from m3q.formats.base import DTYPES, TensorSpec
from m3q.formats.table import PLAIN
from m3q.kernels.embedding import PackedEmbedding
from m3q.kernels.holders import Holder, WeightShard, holder_type
from m3q.kernels.layers import PackedExperts, PackedLinear
from m3q.kernels.tiles import STEP_COLUMNS
from m3q.loaders.receiver import Receiver
from m3q.loaders.served_model import ServedMatrix, ServedModel, convert_advice
from m3q.models.roles import DOWN, GATE, UP, Kind, Role
from m3q.models.served import ServedModule

_SHARD_IDS: Mapping[tuple[Kind | None, str], Hashable] = {
    **{(Kind.ATTENTION, part): part for part in "qkv"},
    **{(Kind.INDEXER, part): f"index_{part}" for part in "qk"},
    (None, GATE): 0,
    (None, UP): 1,
}
_EXPERT_PARTS = {"w1": GATE, "w3": UP, "w2": DOWN}
_ROUNDED_ROWS = 4096  # at a time: a whole head in F32 would take 5 GB, and rounding it several times that
_KERNEL_ROWS = 128  # a back end would refuse or copy other heights, such as M3's head of 25,008 rows on eight ranks


@dataclass(frozen=True)
class Rank:
    number: int = 0
    count: int = 1


def _holder_type(matrices: Sequence[ServedMatrix]) -> type[Holder]:
    """Return the holder of matrices that one kernel must multiply."""
    kind = holder_type(matrices[0].scheme)
    if other := next((each for each in matrices if each.scheme.format != matrices[0].scheme.format), None):
        raise InputError(f"{matrices[0].name} and {other.name} differ in format. Quantize a layer's experts in one.")
    assert kind  # `ServedModel` has refused all other formats
    return kind


def _require_loading(prefix: str, loading: Sequence[Holder] | None) -> None:
    if loading is None:
        raise InputError(f"{prefix} is loaded and repacked already, and cannot be reloaded in place. Restart vLLM.")


def _require_whole_blocks(name: str, shard: WeightShard, block: tuple[int, int], ranks: int) -> None:
    for side, own, unit in zip(("outputs", "inputs"), shard.shape, block, strict=True):
        if own % unit:
            raise InputError(
                f"{name} would have {own} {side} on each of {ranks} ranks, and packed ones come in multiples of "
                f"{unit}. Use a smaller --tensor-parallel-size, with --pipeline-parallel-size."
            )


class LinearWeights:
    """One of vLLM's linear layers. It may fuse several matrices, and each keeps its own scheme."""

    def __init__(
        self,
        model: ServedModel,
        module: ServedModule,
        own_rows: Sequence[int],
        own_columns: int,
        rank: Rank,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._prefix = module.prefix
        self._receivers: dict[Hashable, Receiver] = {}
        self._runs: list[PackedLinear | torch.Tensor] = []  # one for each run of matrices that have the same scheme
        roles = sorted(module.members, key=lambda role: role.kind is Kind.INDEXER)  # vLLM puts the indexer last
        matrices, shards, holders = model.matrices, {}, []
        for role, count in zip(roles, own_rows, strict=True):
            shape = matrices[role].shape
            spans = even_span(shape[0], count, rank), even_span(shape[1], own_columns, rank)
            shards[role] = WeightShard(shape, matrices[role].scheme, *spans)
        for scheme, alike in groupby(roles, key=lambda role: matrices[role].scheme):
            run = list(alike)
            kind = _holder_type([matrices[role] for role in run])
            for role in run:
                _require_whole_blocks(matrices[role].name, shards[role], kind.block(scheme), rank.count)
            holders.append(holder := kind([[shards[role] for role in run]], dtype, device))
            for role in run:
                shard_id = _SHARD_IDS.get((role.kind, role.part), _SHARD_IDS.get((None, role.part)))
                self._receivers[shard_id] = Receiver(matrices[role].name, shards[role], holder, model.source_formats)
        self._loading: list[Holder] | None = holders

    def receive(self, shard_id: Hashable, suffix: str, tensor: torch.Tensor) -> None:
        _require_loading(self._prefix, self._loading)
        if shard_id not in self._receivers:
            raise InputError(
                f"{self._prefix}.{suffix} holds several matrices that vLLM reads apart. {convert_advice()}"
            )
        self._receivers[shard_id].receive(suffix, tensor)

    def finish(self) -> None:
        for receiver in self._receivers.values():
            receiver.require_complete()
        self._runs = [
            holder.matrices if isinstance(holder.matrices, torch.Tensor) else holder.linear(self._prefix)
            for holder in self._loading or ()
        ]
        self._receivers, self._loading = {}, None

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = [inputs @ run.T if isinstance(run, torch.Tensor) else run(inputs) for run in self._runs]
        return torch.cat(outputs, dim=-1) if len(outputs) > 1 else outputs[0]


class VocabularyWeights:
    """A rank's rows of the head or of the embedding."""

    def __init__(
        self, model: ServedModel, matrix: ServedMatrix, tokens: range, dtype: torch.dtype, device: torch.device
    ) -> None:
        """`tokens` may be empty, since vLLM pads the vocabulary before it cuts it."""
        self._matrix, width, scheme = matrix, matrix.shape[1], matrix.scheme
        pieces: dict[range | None, WeightShard] = {}  # by the rows that are rounded together, if any are
        if model.source_formats:
            runs = (tokens[start : start + _ROUNDED_ROWS] for start in range(0, len(tokens), _ROUNDED_ROWS))
            pieces = {rows: WeightShard.whole((len(rows), width), scheme) for rows in runs}
        elif tokens:
            pieces = {None: WeightShard(matrix.shape, scheme, slice(tokens.start, tokens.stop), slice(0, width))}
        zeros = WeightShard.whole((-len(tokens) % _KERNEL_ROWS if tokens else _KERNEL_ROWS, width), scheme)
        holder = _holder_type([matrix])([[*pieces.values(), zeros]], dtype, device)
        for suffix, spec in scheme.layout(zeros.shape).items() if zeros.shape[0] else ():
            holder.put(zeros, suffix, torch.zeros(spec.shape, dtype=DTYPES[spec.dtype]))
        self._loading: list[Holder] | None = [holder]
        self._receivers = {
            rows: Receiver(matrix.name, shard, holder, model.source_formats) for rows, shard in pieces.items()
        }

    def receive(self, suffix: str, tensor: torch.Tensor) -> None:
        name, shape = self._matrix.name, self._matrix.shape
        _require_loading(name, self._loading)
        for rows, receiver in self._receivers.items():
            if rows and tensor.shape != shape:
                raise InputError(f"{name}.{suffix} is {TensorSpec.of(tensor)}. m3q rounds only floats {list(shape)}.")
            receiver.receive(suffix, tensor[rows.start : rows.stop] if rows else tensor)

    def _full_holder(self) -> Holder:
        for receiver in self._receivers.values():
            receiver.require_complete()
        assert self._loading
        (holder,), self._receivers, self._loading = self._loading, {}, None
        return holder


class HeadWeights(VocabularyWeights):
    def finish(self) -> None:
        self._layer = self._full_holder().linear(self._matrix.name)

    def __call__(self, inputs: torch.Tensor, padded_width: int) -> torch.Tensor:
        """vLLM's padding may be wider or narrower than the kernel's."""
        padding = padded_width - (logits := self._layer(inputs)).shape[-1]
        return torch.nn.functional.pad(logits, (0, padding)) if padding else logits


class EmbeddingWeights(VocabularyWeights):
    def finish(self) -> None:
        holder = self._full_holder()
        self._layer = PackedEmbedding(holder.matrices, holder.dtype)

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        """`ids` count from the rank's first token."""
        return self._layer(ids)


class ExpertWeights:
    """A layer's routed experts. Under tensor parallelism the result is a partial sum, which vLLM reduces."""

    def __init__(
        self,
        model: ServedModel,
        module: ServedModule,
        tensor_rank: Rank,
        expert_rank: Rank,
        dtype: torch.dtype,
        device: torch.device,
        is_given: Callable[[int], bool] | None = None,
    ) -> None:
        """`is_given` says which experts to hold, if the caller has decided that."""
        self._model, self._prefix = model, module.prefix
        layer, architecture = module.members[0].layer or 0, model.architecture
        experts = [_expert_matrices(model, layer, number) for number in range(architecture.experts)]
        kind = _holder_type([matrix for expert in experts for matrix in expert.values()])
        sizes = [sum(matrix.scheme.bits for matrix in expert.values()) for expert in experts]
        held = list(filter(is_given, range(len(experts)))) if is_given else dealt_experts(sizes, expert_rank, layer)
        # The channels are the rows of gate and up, and the columns of down.
        blocks = (kind.block(matrix.scheme)[part == DOWN] for expert in experts for part, matrix in expert.items())
        # With whole steps, the fast kernel can run.
        width, hidden = architecture.expert_width, slice(0, architecture.hidden_size)
        span = channel_span(width, math.lcm(math.gcd(width, STEP_COLUMNS), *blocks), tensor_rank, layer)
        self._held = held if span.stop > span.start else []

        self._receivers: dict[tuple[int, str], Receiver] = {}
        self._layer: PackedExperts | None = None

        def holder_of(parts: Sequence[str], rows: slice, columns: slice) -> Holder:
            matrices = {(number, part): experts[number][part] for number in self._held for part in parts}
            shards = {key: WeightShard(each.shape, each.scheme, rows, columns) for key, each in matrices.items()}
            holder = kind([[shards[number, part] for part in parts] for number in self._held], dtype, device)
            for key, shard in shards.items():
                self._receivers[key] = Receiver(matrices[key].name, shard, holder, model.source_formats)
            return holder

        self._loading: list[Holder] | None = (
            [holder_of((GATE, UP), span, hidden), holder_of((DOWN,), hidden, span)] if self._held else []
        )

    def receive(self, expert: int, shard_id: str, suffix: str, tensor: torch.Tensor) -> bool:
        """Take one tensor. Returns False if another rank holds its expert."""
        _require_loading(self._prefix, self._loading)
        if receiver := self._receivers.get((expert, _EXPERT_PARTS[shard_id])):
            receiver.receive(suffix, tensor)
        return bool(receiver)

    def finish(self) -> None:
        for receiver in self._receivers.values():
            receiver.require_complete()
        if self._loading:
            architecture, places = self._model.architecture, {number: local for local, number in enumerate(self._held)}
            local_of = [places.get(number, -1) for number in range(architecture.experts)]
            gate_up, down = self._loading
            self._layer = gate_up.experts(self._prefix, down, local_of, architecture.activation)
        self._receivers, self._loading = {}, None

    def __call__(self, inputs: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return self._layer(inputs, ids, weights) if self._layer else torch.zeros_like(inputs)


def _expert_matrices(model: ServedModel, layer: int, number: int) -> dict[str, ServedMatrix]:
    found = {part: model.matrices[Role(Kind.EXPERT, part, layer, number)] for part in (GATE, UP, DOWN)}
    if plain := next((matrix for matrix in found.values() if matrix.scheme == PLAIN), None):
        raise InputError(
            f"{plain.name} is unquantized among packed experts, which m3q does not serve. Quantize it too."
        )
    if found[GATE].scheme.bits != found[UP].scheme.bits:
        raise InputError(f"{found[GATE].name} and {found[UP].name} differ in width. {convert_advice()}")
    return found


def dealt_experts(sizes: Sequence[int], rank: Rank, layer: int) -> list[int]:
    """Return a rank's experts. The largest go first, each to the emptiest rank: runs of ids could differ by half."""
    loads, hands = [0] * rank.count, [list[int]() for _ in range(rank.count)]
    for expert in sorted(range(len(sizes)), key=lambda expert: -sizes[expert]):
        hands[lightest := loads.index(min(loads))].append(expert)
        loads[lightest] += sizes[expert]
    return sorted(hands[(rank.number + layer) % rank.count])


def channel_span(width: int, unit: int, rank: Rank, layer: int) -> slice:
    """Return a rank's channels of every expert, in whole units. Spare units go to other ranks in each layer."""
    units, turn = width // unit, (rank.number + layer) % rank.count
    return slice(units * turn // rank.count * unit, units * (turn + 1) // rank.count * unit)


def even_span(size: int, own: int, rank: Rank) -> slice:
    """Return a rank's rows or columns as vLLM cuts them: equal runs, repeated if too few, as KV heads may be."""
    start = rank.number * (size // own) // rank.count * own
    return slice(start, start + own)
