"""What vLLM's layers call to load, shard, count and multiply. It needs no vLLM, so it can be tested on any GPU."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch

from m3q.errors import InputError
from m3q.formats.table import PLAIN
from m3q.kernels.layers import PackedExperts, PackedLinear
from m3q.kernels.packed import PackedMatrices
from m3q.kernels.tiles import STEP_COLUMNS
from m3q.loaders.receiver import Receiver, Share
from m3q.loaders.served_model import Matrix, ServedModel, convert_advice
from m3q.models.roles import DOWN, GATE, UP, Kind, Role
from m3q.models.served import ServedModule

_SHARD_IDS: Mapping[tuple[Kind | None, str], Hashable] = {
    **{(Kind.ATTENTION, part): part for part in "qkv"},
    **{(Kind.INDEXER, part): f"index_{part}" for part in "qk"},
    (None, GATE): 0,
    (None, UP): 1,
}
_EXPERT_PARTS = {"w1": GATE, "w3": UP, "w2": DOWN}


@dataclass(frozen=True)
class Rank:
    number: int = 0
    count: int = 1


def _packed_share(matrices: PackedMatrices, number: int, first_row: int, rows: slice, columns: slice) -> Share:
    place = slice(first_row, first_row + rows.stop - rows.start)
    return Share(rows, columns, matrices.words_of(number)[place], matrices.scales[number, place])


def _common_group(matrices: Sequence[Matrix], columns: int) -> int:
    return math.gcd(STEP_COLUMNS, columns, *(matrix.scheme.group_size for matrix in matrices))


def _require_loading(prefix: str, loading: Sequence[object]) -> None:
    if not loading:
        raise InputError(f"{prefix} is loaded and repacked already, and cannot be reloaded in place. Restart vLLM.")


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
        self._prefix, self._dtype = module.prefix, dtype
        self._receivers: dict[Hashable, Receiver] = {}
        self._loading: list[PackedMatrices | torch.Tensor] = []
        self._runs: list[PackedLinear | torch.Tensor] = []
        roles = sorted(module.members, key=lambda role: role.kind is Kind.INDEXER)  # vLLM puts the indexer last
        members = [(role, model.matrices[role], rows) for role, rows in zip(roles, own_rows, strict=True)]
        columns = even_span(members[0][1].shape[1], own_columns, rank)
        for scheme, alike in groupby(members, key=lambda member: member[1].scheme):
            run, first = list(alike), 0
            shape = sum(rows for *_, rows in run), own_columns
            if scheme == PLAIN:
                self._loading.append(torch.empty(shape, dtype=dtype, device=device))
            elif own_columns % 32:
                raise InputError(
                    f"{run[0][1].name} would have {own_columns} inputs on each of {rank.count} ranks, and packed ones "
                    "come in multiples of 32. Use a smaller --tensor-parallel-size, with --pipeline-parallel-size."
                )
            else:
                self._loading.append(
                    PackedMatrices(shape, [scheme.bits], _common_group([run[0][1]], own_columns), device)
                )
            for role, matrix, count in run:
                rows, target = even_span(matrix.shape[0], count, rank), self._loading[-1]
                share = (
                    Share(rows, columns, target[first : first + count])
                    if isinstance(target, torch.Tensor)
                    else _packed_share(target, 0, first, rows, columns)
                )
                shard_id = _SHARD_IDS.get((role.kind, role.part), _SHARD_IDS.get((None, role.part)))
                self._receivers[shard_id], first = Receiver(matrix, share, model.source_formats), first + count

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
            run if isinstance(run, torch.Tensor) else PackedLinear(self._prefix, run, self._dtype)
            for run in self._loading
        ]
        self._receivers, self._loading = {}, []

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = [inputs @ run.T if isinstance(run, torch.Tensor) else run(inputs) for run in self._runs]
        return torch.cat(outputs, dim=-1) if len(outputs) > 1 else outputs[0]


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
        self._model, self._prefix, self._dtype = model, module.prefix, dtype
        layer, architecture = module.members[0].layer or 0, model.architecture
        experts = [_expert_matrices(model, layer, number) for number in range(architecture.experts)]
        sizes = [sum(matrix.scheme.bits for matrix in expert.values()) for expert in experts]
        held = list(filter(is_given, range(len(experts)))) if is_given else dealt_experts(sizes, expert_rank, layer)
        # With whole groups no scale is held twice, and with whole steps the fast kernel can run.
        width, hidden = architecture.expert_width, slice(0, architecture.hidden_size)
        span = channel_span(width, math.gcd(width, STEP_COLUMNS), tensor_rank, layer)
        own = span.stop - span.start
        self._held = held if own else []

        def packed(shape: tuple[int, int], *parts: str) -> PackedMatrices:
            group_size = _common_group([expert[part] for expert in experts for part in parts], shape[1])
            return PackedMatrices(shape, [experts[n][parts[0]].scheme.bits for n in self._held], group_size, device)

        gate_up, down = packed((2 * own, hidden.stop), GATE, UP), packed((hidden.stop, own), DOWN)
        places = {GATE: (gate_up, 0, span, hidden), UP: (gate_up, own, span, hidden), DOWN: (down, 0, hidden, span)}
        self._receivers = {
            (number, part): Receiver(
                experts[number][part], _packed_share(target, local, first, rows, columns), model.source_formats
            )
            for local, number in enumerate(self._held)
            for part, (target, first, rows, columns) in places.items()
        }
        self._loading = [gate_up, down]
        self._layer: PackedExperts | None = None

    def receive(self, expert: int, shard_id: str, suffix: str, tensor: torch.Tensor) -> bool:
        """False for an expert that another rank holds."""
        _require_loading(self._prefix, self._loading)
        if receiver := self._receivers.get((expert, _EXPERT_PARTS[shard_id])):
            receiver.receive(suffix, tensor)
        return bool(receiver)

    def finish(self) -> None:
        for receiver in self._receivers.values():
            receiver.require_complete()
        if self._held:
            architecture, places = self._model.architecture, {number: local for local, number in enumerate(self._held)}
            local_of = [places.get(number, -1) for number in range(architecture.experts)]
            gate_up, down = self._loading
            self._layer = PackedExperts(self._prefix, gate_up, down, local_of, architecture.activation, self._dtype)
        self._receivers, self._loading = {}, []

    def __call__(self, inputs: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return self._layer(inputs, ids, weights) if self._held and self._layer else torch.zeros_like(inputs)


def _expert_matrices(model: ServedModel, layer: int, number: int) -> dict[str, Matrix]:
    found = {part: model.matrices[Role(Kind.EXPERT, part, layer, number)] for part in (GATE, UP, DOWN)}
    if plain := next((matrix for matrix in found.values() if matrix.scheme == PLAIN), None):
        raise InputError(
            f"{plain.name} is unquantized among packed experts, which m3q does not serve. Quantize it too."
        )
    if found[GATE].scheme.bits != found[UP].scheme.bits:
        raise InputError(f"{found[GATE].name} and {found[UP].name} differ in width. {convert_advice()}")
    return found


def dealt_experts(sizes: Sequence[int], rank: Rank, layer: int) -> list[int]:
    """Largest first, each to the rank that has least: runs of ids could differ by half in bytes."""
    loads, hands = [0] * rank.count, [list[int]() for _ in range(rank.count)]
    for expert in sorted(range(len(sizes)), key=lambda expert: -sizes[expert]):
        hands[lightest := loads.index(min(loads))].append(expert)
        loads[lightest] += sizes[expert]
    return sorted(hands[(rank.number + layer) % rank.count])


def channel_span(width: int, unit: int, rank: Rank, layer: int) -> slice:
    """Whole units of each expert's inner width. Where they do not divide evenly, the larger shares go round."""
    units, turn = width // unit, (rank.number + layer) % rank.count
    return slice(units * turn // rank.count * unit, units * (turn + 1) // rank.count * unit)


def even_span(size: int, own: int, rank: Rank) -> slice:
    """vLLM's own rule for a linear layer: equal runs, repeated where there are fewer than ranks, as of KV heads."""
    start = rank.number * (size // own) // rank.count * own
    return slice(start, start + own)
