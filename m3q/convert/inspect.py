"""`m3q inspect`: what a checkpoint holds, from its config and headers."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from math import prod

from m3q.checkpoint.source import GgufSource, Source
from m3q.models.index import ModelIndex, quantization_section
from m3q.models.roles import DENSE_KINDS, GATE_UP, Kind


@dataclass(frozen=True)
class LayerWidths:
    expert_bits: float | None
    widths: dict[int, float]  # of the layer's routed-expert weights, by width
    dense_bits: list[int]


@dataclass(frozen=True)
class Inspection:
    family: str
    layout: str
    text_only: bool
    quant_method: str | None
    expert_bits: float
    stored_bits: float
    total_bytes: int
    tensors: int
    bytes_by_role: dict[str, int]
    formats_by_role: dict[str, list[str]]
    layers: dict[int, LayerWidths]
    problem_count: int  # tensors that are missing, unknown or misshapen


def inspect(name: str) -> Inspection:
    index = ModelIndex.open(source := Source.locate(name, any_format=True))
    inventory = index.inventory
    sizes: Counter[str] = Counter()
    formats: dict[str, set[str]] = defaultdict(set)
    routed: dict[int | None, Counter[int]] = defaultdict(Counter)
    dense: dict[int | None, set[int]] = defaultdict(set)
    for role, stored in inventory.weights.items():
        sizes[role.kind] += index.bytes_of(stored)
        formats[role.kind].add(stored.format.name)
        if role.kind is Kind.EXPERT:
            routed[role.layer][index.bits(stored)] += prod(stored.shape)
        elif role.kind in DENSE_KINDS:
            dense[role.layer].add(index.bits(stored))
    for tensor, role in inventory.passthrough.items():
        sizes[role.kind] += index.specs[tensor].nbytes
    sizes["second_copies"] = sum(index.specs[tensor].nbytes for tensor in inventory.duplicates)
    sizes["unknown"] = index.total_bytes - sizes.total()

    def widths(layer: int) -> LayerWidths:
        shares = {bits: count / routed[layer].total() for bits, count in sorted(routed[layer].items())}
        mean = sum(bits * share for bits, share in shares.items())
        return LayerWidths(mean or None, shares, sorted(dense[layer]))

    return Inspection(
        family=index.family.model_types[0],
        layout="llama.cpp" if isinstance(source, GgufSource) else _layout(index),
        text_only=not index.vision_tensors,
        quant_method=quantization_section(index.config).get("quant_method"),
        expert_bits=index.expert_bits,
        stored_bits=index.stored_bits,
        total_bytes=index.total_bytes,
        tensors=len(index.specs),
        bytes_by_role={str(role): size for role, size in sizes.most_common() if size},
        formats_by_role={str(role): sorted(names) for role, names in formats.items()},
        layers={layer: widths(layer) for layer in range(index.architecture.layers)},
        problem_count=len(inventory.problems),
    )


def _layout(index: ModelIndex) -> str:
    family = index.family
    is_native = family.serving.reads_every_spelling or all(
        role.part != GATE_UP and stored.module == family.name_of(role)
        for role, stored in index.inventory.weights.items()
    )
    if not is_native or any(official != name for official, name in index.vision_tensors.items()):
        return "transformers"
    return "official"
