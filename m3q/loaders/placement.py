"""Divide a layer's routed experts among ranks. Routing uses global ids, so the plugin is free in how it does that."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Rank:
    number: int = 0
    count: int = 1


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
