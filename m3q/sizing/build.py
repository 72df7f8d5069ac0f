"""One way to store a model, and the bytes that it takes."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from m3q.configs.plan import Plan
from m3q.configs.scheme import MXFP4, MXFP8, NVFP4, PLAIN, Number, Scheme
from m3q.models.architecture import Architecture, section
from m3q.models.family import Family
from m3q.models.inventory import quantization_section
from m3q.models.planned import dense_schemes
from m3q.models.roles import DENSE_KINDS, Kind, Role
from m3q.models.survey import Survey
from m3q.models.table import served_family

_NVFP4_SCALARS = 8  # a global scale and an input scale, for each matrix
_ROUNDED = DENSE_KINDS | {Kind.EXPERT}
_FP8_METHODS = {"fp8": Scheme(8, 128, Number.BLOCK_FP8), "mxfp8": MXFP8}


@dataclass(frozen=True)
class Blueprint:
    """What a config says of a model."""

    family: Family
    architecture: Architecture
    plain_bytes: int  # of an unquantized number
    tower_numbers: int
    source_schemes: tuple[Scheme, Scheme]  # of the experts and of the dense matrices, as the config declares them
    source_bytes: int | None = None  # if headers or a manifest have told
    unforeseen_bytes: int = 0  # which only the headers show: a draft model, or tensors in a wider type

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
        return cls(family, family.architecture(config), 4 if dtypes else 2, tower, _declared_schemes(config))

    @classmethod
    def surveyed(cls, survey: Survey) -> "Blueprint":
        model = cls.of(survey.config)
        foreseen = Build.uniform(model, PLAIN, {})
        kept = {role: weight for role, weight in survey.inventory.weights.items() if role.kind not in _ROUNDED}
        real = sum(survey.bytes_of(w) if w.scheme == PLAIN else 2 * math.prod(w.shape) for w in kept.values())
        real += sum(survey.specs[name].nbytes for name in survey.inventory.passengers)
        expected = sum(foreseen.weight_bytes(role) for role in kept if role in model.architecture.other_shapes)
        unforeseen = round(real - expected - model.tower_numbers * model.plain_bytes)
        return replace(model, source_bytes=survey.total_bytes, unforeseen_bytes=unforeseen)


def _declared_schemes(config: Mapping[str, Any]) -> tuple[Scheme, Scheme]:
    """Near enough for a size. Each dialect names an FP4 format in a place of its own."""
    declared = quantization_section(config)
    dense, text = _FP8_METHODS.get(str(declared.get("quant_method")), PLAIN), str(declared).lower()
    if "moe_quant_algo" in declared or "nvfp4" in text:
        return NVFP4, dense
    return MXFP4 if "mxfp4" in text else dense, dense


@dataclass(frozen=True)
class Build:
    model: Blueprint
    experts: Scheme  # their kind of number and their group size
    layer_bits: Mapping[int, float]  # the mean width of each layer's experts
    others: Mapping[Role, Scheme]  # the other weights that are quantized

    @classmethod
    def planned(cls, model: Blueprint, plan: Plan) -> "Build":
        layer_bits = {index: widths.mean for index, widths in plan.layers.items()}
        return cls(model, Scheme(0, plan.group_size), layer_bits, dense_schemes(model.architecture, plan))

    @classmethod
    def uniform(cls, model: Blueprint, experts: Scheme, by_kind: Mapping[Kind, Scheme]) -> "Build":
        shapes = model.architecture.layer_shapes
        others = {role: by_kind[role.kind] for role, shape in shapes.items() if role.kind in by_kind and shape[1:]}
        return cls(model, experts, dict.fromkeys(model.architecture.moe_layers, experts.bits), others)

    @classmethod
    def source(cls, model: Blueprint) -> "Build":
        """As it is before m3q rounds it."""
        experts, dense = model.source_schemes
        return cls.uniform(model, experts, dict.fromkeys(DENSE_KINDS, dense))

    @classmethod
    def stored(cls, survey: Survey) -> "Build":
        """For a sound checkpoint."""
        architecture, bits = survey.architecture, Counter[Any]()
        for role, weight in survey.inventory.weights.items():
            bits[role.layer] += survey.bits(weight) * math.prod(weight.shape) * (role.kind is Kind.EXPERT)
        layer_bits = {index: bits[index] / architecture.layer_expert_weights for index in architecture.moe_layers}
        experts = max((weight.scheme for weight in survey.experts), key=lambda scheme: scheme.group_size, default=PLAIN)
        others = {role: found.scheme for role in architecture.layer_shapes if (found := survey.stored(role))}
        return cls(Blueprint.of(survey.config), experts, layer_bits, others)

    @property
    def expert_bits(self) -> float:
        return sum(self.layer_bits.values()) / len(self.layer_bits)

    @property
    def stored_bits(self) -> float:
        return 8 * sum(map(self.expert_bytes, self.layer_bits)) / self.model.architecture.expert_weights

    @property
    def sizes(self) -> dict[str, Any]:
        """The three that are always given together."""
        return {"expert_bits": self.expert_bits, "stored_bits": self.stored_bits, "total_bytes": self.total_bytes}

    def expert_bytes(self, layer: int, in_file: bool = True) -> float:
        architecture = self.model.architecture
        if layer not in self.layer_bits:
            return 0
        each = architecture.hidden_size * architecture.expert_width
        return 3 * architecture.experts * _bytes(each, self.experts, self.layer_bits[layer], in_file)

    def weight_bytes(self, role: Role, in_file: bool = True) -> float:
        """Of anything but a routed expert."""
        count, scheme = math.prod(self.model.architecture.other_shapes[role]), self.others.get(role, PLAIN)
        if scheme != PLAIN:
            return _bytes(count, scheme, scheme.bits, in_file)
        if role.kind is Kind.ROUTER and self.model.family.has_f32_routers:
            return 4 * count
        return count * (self.model.plain_bytes if in_file else 2)

    @property
    def total_bytes(self) -> int:
        """Of the tensors. The shards' headers add about 130 bytes for each."""
        others = sum(map(self.weight_bytes, self.model.architecture.other_shapes))
        tower = self.model.tower_numbers * self.model.plain_bytes
        return round(others + tower + self.model.unforeseen_bytes + sum(map(self.expert_bytes, self.layer_bits)))


def _bytes(count: int, scheme: Scheme, bits: float, in_file: bool) -> float:
    for_each_group = {
        Number.FLOAT: 0,
        Number.INTEGER: 2 + in_file * bits / 8,  # zero points are written, but never loaded
        Number.BLOCK_FP8: 4 / 128,
    }.get(scheme.number, 1)
    scalars = _NVFP4_SCALARS * (scheme.number is Number.NVFP4)
    return count * (bits / 8 + for_each_group / (scheme.group_size or 1)) + scalars
