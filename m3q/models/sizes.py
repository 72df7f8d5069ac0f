"""The scheme that a plan gives each matrix, and the bytes that a model then takes. Every size is a sum over layouts."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, cast

from m3q.configs.plan import FUSED_GROUPS, UNQUANTIZED, DenseKey, Plan
from m3q.configs.plan_file import Extent
from m3q.formats.base import Scheme, Shape
from m3q.formats.table import FORMATS, INT, PLAIN, format_named
from m3q.models.architecture import Architecture, section
from m3q.models.families.base import Family
from m3q.models.families.table import served_family
from m3q.models.index import ModelIndex, quantization_section
from m3q.models.roles import DENSE_KINDS, DOWN, TABLE_KINDS, Kind, Role

_ROUNDED = DENSE_KINDS | {Kind.EXPERT}


def extent_of(architecture: Architecture) -> Extent:
    def layers(kind: Kind) -> list[int]:
        return sorted({role.layer or 0 for role in architecture.layer_shapes if role.kind is kind})

    dense_layers: dict[str, Sequence[int]] = {name: layers(Kind(name)) for name in FUSED_GROUPS}
    return Extent(architecture.moe_layers, architecture.experts, dense_layers, architecture.tied_head)


def dense_key(role: Role) -> DenseKey | None:
    """The key under which a plan has a matrix's bit width. None for routed experts, and for what is never quantized."""
    if role.kind in DENSE_KINDS:
        return FUSED_GROUPS[role.kind][role.part in ("o", DOWN)], role.layer
    return (role.kind.value, None) if role.kind in TABLE_KINDS else None


def planned_scheme(plan: Plan, role: Role) -> Scheme:
    """The role may be gate and up together, but not a stack of experts."""
    if role.layer is not None and role.expert is not None:
        widths = plan.layers[role.layer]
        bits = (widths.down if role.part == DOWN else widths.gate_up)[role.expert]
        return format_named(plan.format).scheme(bits, plan.group_size)
    bits = plan.dense_bits_of(key) if (key := dense_key(role)) else UNQUANTIZED
    return PLAIN if bits == UNQUANTIZED else INT.scheme(bits, plan.group_size)


def dense_schemes(architecture: Architecture, plan: Plan) -> dict[Role, Scheme]:
    """Return the schemes of the matrices that the plan quantizes, routed experts apart."""
    return {role: scheme for role in architecture.other_shapes if (scheme := planned_scheme(plan, role)) != PLAIN}


@dataclass(frozen=True)
class Blueprint:
    """What a config says of a model."""

    family: Family
    architecture: Architecture
    experts_per_token: int
    plain_bytes: int  # of an unquantized number
    tower_numbers: int
    source_schemes: tuple[Scheme, Scheme]  # of the experts and of the dense matrices, as the config declares them
    source_bytes: int | None = None  # if headers or a manifest have told
    unforeseen_bytes: int = 0  # which only the headers show: a draft model, or tensors in a wider type
    table_bytes: Mapping[Role, int] = field(default_factory=dict)  # of the head and the embedding, if headers have told

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Blueprint":
        family, text = served_family(config), section(config, "text_config", config)
        dtypes = {
            place.get(key)
            for place in (config, text)
            for key in ("dtype", "torch_dtype")
            if place.get(key) == "float32"
        }
        vision = family.vision if "vision_config" in config else None
        has_tower = vision and family.serving.model_class != vision.text_only_class
        tower = sum(map(math.prod, vision.shapes(config).values())) if vision and has_tower else 0
        architecture, schema = family.architecture(config), family.schema
        active = schema.size(schema.complete(config), "experts_per_token")
        return cls(family, architecture, active, 4 if dtypes else 2, tower, _declared_schemes(config))

    @classmethod
    def indexed(cls, index: ModelIndex) -> "Blueprint":
        model = cls.of(index.config)
        kept = {
            role: index.bytes_of(weight) if weight.scheme == PLAIN else 2 * math.prod(weight.shape)
            for role, weight in index.inventory.weights.items()
            if role.kind not in _ROUNDED
        }
        model = replace(model, table_bytes={role: size for role, size in kept.items() if role.kind in TABLE_KINDS})
        foreseen = Build.uniform(model, PLAIN, {})
        real = sum(kept.values()) + sum(index.specs[name].nbytes for name in index.inventory.passthrough)
        expected = sum(foreseen.weight_bytes(role) for role in kept if role in model.architecture.other_shapes)
        unforeseen = round(real - expected - model.tower_numbers * model.plain_bytes)
        return replace(model, source_bytes=index.total_bytes, unforeseen_bytes=unforeseen)


def _declared_schemes(config: Mapping[str, Any]) -> tuple[Scheme, Scheme]:
    """Near enough for a size. Each dialect names a format for the experts in a place of its own."""
    declared = quantization_section(config)
    originals = (
        each for each in FORMATS if not each.is_coarse and each.dialects[-1:] == (declared.get("quant_method"),)
    )
    dense, text = next(originals, PLAIN.format).scheme(), str(declared).lower()
    named = (
        each
        for each in FORMATS
        if each.is_coarse and each.dialects and each.key and re.search(rf"(?<![a-z]){each.key}", text)
    )
    return next((each.scheme() for each in named), dense), dense


@dataclass(frozen=True)
class Build:
    model: Blueprint
    experts: Scheme  # their format and their group size
    layer_bits: Mapping[int, float]  # the mean width of each layer's experts
    others: Mapping[Role, Scheme]  # the other weights that are quantized

    @classmethod
    def planned(cls, model: Blueprint, plan: Plan) -> "Build":
        layer_bits = {index: widths.mean for index, widths in plan.layers.items()}
        return cls(
            model,
            format_named(plan.format).scheme(group_size=plan.group_size),
            layer_bits,
            dense_schemes(model.architecture, plan),
        )

    @classmethod
    def uniform(cls, model: Blueprint, experts: Scheme, by_kind: Mapping[Kind, Scheme]) -> "Build":
        shapes = model.architecture.layer_shapes
        others = {role: by_kind[role.kind] for role, shape in shapes.items() if role.kind in by_kind and shape[1:]}
        return cls(model, experts, dict.fromkeys(model.architecture.moe_layers, experts.bits), others)

    @classmethod
    def source(cls, model: Blueprint) -> "Build":
        """The model as published, before m3q rounds it."""
        experts, dense = model.source_schemes
        return cls.uniform(model, experts, dict.fromkeys(DENSE_KINDS, dense))

    @classmethod
    def stored(cls, index: ModelIndex) -> "Build":
        """The model as a sound checkpoint stores it."""
        architecture, bits = index.architecture, Counter[Any]()
        for role, weight in index.inventory.weights.items():
            bits[role.layer] += index.bits(weight) * math.prod(weight.shape) * (role.kind is Kind.EXPERT)
        layer_bits = {layer: bits[layer] / architecture.layer_expert_weights for layer in architecture.moe_layers}
        experts = max((weight.scheme for weight in index.experts), key=lambda scheme: scheme.group_size, default=PLAIN)
        others = {role: found.scheme for role in architecture.other_shapes if (found := index.stored(role))}
        return cls(Blueprint.of(index.config), experts, layer_bits, others)

    @property
    def expert_bits(self) -> float:
        return sum(self.layer_bits.values()) / len(self.layer_bits)

    @property
    def stored_bits(self) -> float:
        return 8 * sum(map(self.expert_bytes, self.layer_bits)) / self.model.architecture.expert_weights

    @property
    def dense_widths(self) -> dict[str, float]:
        """The mean bit width of each kind of dense matrix that the model has, and of its head and embedding."""
        bits, counts = defaultdict[str, int](int), defaultdict[str, int](int)
        for role, shape in self.model.architecture.other_shapes.items():
            if dense_key(role):
                bits[role.kind.value] += self.others.get(role, PLAIN).bits * math.prod(shape)
                counts[role.kind.value] += math.prod(shape)
        return {kind: bits[kind] / counts[kind] for kind in sorted(counts)}

    @property
    def sizes(self) -> dict[str, Any]:
        """The three that are always given together."""
        return {"expert_bits": self.expert_bits, "stored_bits": self.stored_bits, "total_bytes": self.total_bytes}

    def expert_bytes(self, layer: int, in_file: bool = True) -> float:
        architecture = self.model.architecture
        if layer not in self.layer_bits:
            return 0
        gate = architecture.expert_width, architecture.hidden_size
        shapes = gate, gate, gate[::-1]
        return architecture.experts * sum(
            _bytes(shape, self.experts, self.layer_bits[layer], in_file) for shape in shapes
        )

    def weight_bytes(self, role: Role, in_file: bool = True) -> float:
        """The size of any weight but a routed expert's."""
        shape, scheme = self.model.architecture.other_shapes[role], self.others.get(role, PLAIN)
        count = math.prod(shape)
        if scheme != PLAIN:
            return _bytes(shape, scheme, scheme.bits, in_file)
        if role.kind is Kind.ROUTER and self.model.family.has_f32_routers:
            return 4 * count
        return self.model.table_bytes.get(role, count * self.model.plain_bytes) if in_file else 2 * count

    @property
    def total_bytes(self) -> int:
        """The size of all tensors. Their headers add about 130 bytes each, and a KV cache's scales 8 a layer."""
        others = sum(map(self.weight_bytes, self.model.architecture.other_shapes))
        tower = self.model.tower_numbers * self.model.plain_bytes
        return round(others + tower + self.model.unforeseen_bytes + sum(map(self.expert_bytes, self.layer_bits)))


@lru_cache(maxsize=4096)  # a search for what fits asks about the same few shapes many times
def _bytes(shape: Shape, scheme: Scheme, bits: float, in_file: bool) -> float:
    """The size of a matrix at a mean bit width, which may lie between those of the format."""
    narrowest, *_, widest = scheme.format.bit_widths * 2
    least, most = (_exact_bytes(shape, replace(scheme, bits=cast(int, each)), in_file) for each in (narrowest, widest))
    if narrowest == widest:
        return least * bits / widest
    return least + (most - least) * (bits - narrowest) / (widest - narrowest)


def _exact_bytes(shape: Shape, scheme: Scheme, in_file: bool) -> int:
    return scheme.nbytes(shape, loaded=not in_file) + 4 * bool(scheme.format.input_scale_suffix)
