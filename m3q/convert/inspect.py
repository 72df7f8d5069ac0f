"""`m3q inspect`: what a checkpoint holds, from its config and headers."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from math import prod

from m3q.checkpoint.source import Source
from m3q.models.inventory import quantization_section
from m3q.models.roles import DENSE_KINDS, GATE_UP, Kind
from m3q.models.survey import Survey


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
    survey = Survey.open(Source.locate(name))
    inventory = survey.inventory
    sizes: Counter[str] = Counter()
    formats: dict[str, set[str]] = defaultdict(set)
    routed: dict[int | None, Counter[int]] = defaultdict(Counter)
    dense: dict[int | None, set[int]] = defaultdict(set)
    for role, stored in inventory.weights.items():
        sizes[role.kind] += survey.bytes_of(stored)
        formats[role.kind].add(stored.storage.name)
        if role.kind is Kind.EXPERT:
            routed[role.layer][survey.bits(stored)] += prod(stored.shape)
        elif role.kind in DENSE_KINDS:
            dense[role.layer].add(survey.bits(stored))
    for tensor, role in inventory.passengers.items():
        sizes[role.kind] += survey.specs[tensor].nbytes
    sizes["second_copies"] = sum(survey.specs[tensor].nbytes for tensor in inventory.duplicates)
    sizes["unknown"] = survey.total_bytes - sizes.total()

    def widths(layer: int) -> LayerWidths:
        shares = {bits: count / routed[layer].total() for bits, count in sorted(routed[layer].items())}
        mean = sum(bits * share for bits, share in shares.items())
        return LayerWidths(mean or None, shares, sorted(dense[layer]))

    return Inspection(
        family=survey.family.model_types[0],
        layout=_layout(survey),
        text_only=not survey.vision_tensors,
        quant_method=quantization_section(survey.config).get("quant_method"),
        expert_bits=survey.expert_bits,
        stored_bits=survey.stored_bits,
        total_bytes=survey.total_bytes,
        tensors=len(survey.specs),
        bytes_by_role={str(role): size for role, size in sizes.most_common() if size},
        formats_by_role={str(role): sorted(names) for role, names in formats.items()},
        layers={layer: widths(layer) for layer in range(survey.architecture.layers)},
        problem_count=len(inventory.problems),
    )


def _layout(survey: Survey) -> str:
    family = survey.family
    is_native = family.serving.reads_every_spelling or all(
        role.part != GATE_UP and stored.module == family.name_of(role)
        for role, stored in survey.inventory.weights.items()
    )
    if not is_native or any(official != name for official, name in survey.vision_tensors.items()):
        return "transformers"
    return "official"
