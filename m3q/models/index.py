"""Give every tensor of a checkpoint a role, and hold it against the config, from the headers alone."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from m3q.checkpoint.side_files import MODELOPT_FILE
from m3q.checkpoint.source import Source
from m3q.configs.plan import GROUP_SIZES
from m3q.configs.stored import read_json
from m3q.errors import InputError
from m3q.formats.base import DTYPES, WHOLE_ROW, Format, Scheme, Shape, TensorSpec
from m3q.formats.kv_cache import CACHE_PROJECTIONS
from m3q.formats.table import ACTIVATION_SUFFIXES, INPUT_SUFFIXES, PLAIN, WEIGHT_SUFFIXES, formats_for
from m3q.formats.unread import require_readable
from m3q.models.architecture import Architecture
from m3q.models.families.base import Family
from m3q.models.families.table import family_of, served_family
from m3q.models.roles import DOWN, GATE, GATE_UP, UP, Kind, Role

_RESTORE = "Download the checkpoint again, or restore its own config.json."
_OUTPUT_SCALE = "output_scale"  # Quark's name for the cache's scales, under q_proj, k_proj and v_proj
_SUFFIXES = WEIGHT_SUFFIXES | ACTIVATION_SUFFIXES | {_OUTPUT_SCALE}


@dataclass(frozen=True)
class StoredWeight:
    module: str
    shape: Shape  # once decoded
    scheme: Scheme
    tensors: Mapping[str, str]  # suffix to full name
    activation_scales: Mapping[str, str]  # the same, for those that the weight's value does not depend on

    @property
    def format(self) -> Format:
        return self.scheme.format

    @property
    def plain_name(self) -> str:
        """The name of the one tensor that holds the weight unquantized."""
        return self.tensors.get("weight", f"{self.module}.weight")


@dataclass(frozen=True)
class Inventory:
    weights: dict[Role, StoredWeight] = field(default_factory=dict)
    passthrough: dict[str, Role] = field(
        default_factory=dict
    )  # vision and draft tensors; the part is the official name
    duplicates: dict[str, str] = field(default_factory=dict)  # a second copy, to the name of the one that counts
    problems: list[str] = field(default_factory=list)

    @property
    def activation_scales(self) -> list[str]:
        return [name for weight in self.weights.values() for name in weight.activation_scales.values()]

    @property
    def cache_scales(self) -> list[str]:
        return [name for name in self.activation_scales if split_name(name)[1] in CACHE_PROJECTIONS]

    def holder(self, role: Role) -> Role | None:
        """The stored weight that is this matrix, or that has it inside."""
        parts = (role.part, GATE_UP) if role.part in (GATE, UP) else (role.part,)
        candidates = (Role(role.kind, part, role.layer, expert) for expert in (role.expert, None) for part in parts)
        return next((candidate for candidate in candidates if candidate in self.weights), None)

    def left_out(self, activation_scales: Sequence[str], vision: Sequence[str] = ()) -> dict[str, str]:
        """Build a manifest's `left_out`: these tensors and the duplicates, with the reasons for dropping them."""
        reasons = {
            "scales for activations or caches, which the output does not round this way": activation_scales,
            "second copies, found equal to the first": list(self.duplicates),
            "the vision tower, as --text-only asks": vision,
        }
        return {names[0]: f"and all like it, {len(names)} tensors: {why}" for why, names in reasons.items() if names}

    def require_sound(self) -> "Inventory":
        if self.problems:
            more = f" ({len(self.problems) - 1:,} more faults: see m3q verify.)" if self.problems[1:] else ""
            raise InputError(self.problems[0] + more)
        return self


def split_name(name: str) -> tuple[str, str]:
    """Module and suffix. A bare parameter, such as the routing bias, counts as its own module's `weight`."""
    module, _, suffix = name.rpartition(".")
    return (module, suffix) if suffix in _SUFFIXES else (name, "weight")


def quantization_section(config: Mapping[str, Any]) -> Mapping[str, Any]:
    places = (config, config.get("text_config"))
    keys = ("quantization_config", "compression_config")  # the second is from early compressed-tensors
    found = (place.get(key) for key in keys for place in places if isinstance(place, Mapping))
    return next((section for section in found if isinstance(section, Mapping)), {})


def with_side_file(config: Mapping[str, Any], folder: Path) -> Mapping[str, Any]:
    """The config as vLLM sees it. ModelOpt's own file stands in for a missing section, or a missing list of layers."""
    section = quantization_section(config)
    inner = section.get("quantization", section)
    is_mixed = isinstance(inner, Mapping) and inner.get("quant_algo") == "MIXED_PRECISION"
    if (section and not (is_mixed and "quantized_layers" not in inner)) or not (folder / MODELOPT_FILE).is_file():
        return config
    described = {"quant_method": "modelopt", **read_json(folder / MODELOPT_FILE)}
    cache = {key: value for key, value in section.items() if key.startswith("kv_cache") and value}
    return {**config, "quantization_config": described | cache}


def require_known(source: Source) -> Mapping[str, Any]:
    """Return the config as vLLM sees it. A family or a format that m3q does not read is refused by its name."""
    family_of(own := source.config())
    config = with_side_file(own, source.folder)
    require_readable(quantization_section(config))
    return config


def take_inventory(family: Family, config: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> Inventory:
    require_readable(quantization_section(config))
    architecture, formats, found = family.architecture(config), formats_for(quantization_section(config)), Inventory()
    shapes = allowed_shapes(architecture)
    held_by: dict[Role, str] = {}
    for module, tensors in _by_module(_take_passthrough(family, specs, found), found).items():
        role = family.role_of(module)
        members = members_of(role, architecture.experts) if role else []
        if role is None or not all(member in shapes for member in members):
            found.problems.append(
                f"{next(iter(tensors.values()))} has no place in the {family.title} model that config.json "
                f"describes, and leaving it out could change the results. {_RESTORE}"
            )
        elif (twin := found.weights.get(role)) and _are_alike(twin.tensors, tensors, specs):
            found.duplicates.update({name: twin.tensors[suffix] for suffix, name in tensors.items()})
        elif other := next((held_by[member] for member in members if member in held_by), None):
            found.problems.append(f"{other} and {module} are the same weight. Remove one of them.")
        else:
            held_by |= dict.fromkeys(members, module)
            shape = stored_shape(role, shapes, architecture.experts)
            try:
                found.weights[role] = _checked(module, shape, tensors, specs, formats)
            except InputError as error:
                found.problems.append(str(error))
    optional = {Role(Kind.HEAD)} if architecture.tied_head else set()
    absent = (role for role in shapes if role not in held_by and role not in optional)
    found.problems.extend(f"The checkpoint lacks {family.name_of(role)}. {_RESTORE}" for role in absent)
    return found


def is_stack(role: Role) -> bool:
    return role.kind is Kind.EXPERT and role.expert is None


def members_of(role: Role, experts: int) -> list[Role]:
    """The single matrices inside a weight that may be fused, stacked or both, in the order of their rows."""
    parts = (GATE, UP) if role.part == GATE_UP else (role.part,)
    numbers = range(experts) if is_stack(role) else (role.expert,)
    return [Role(role.kind, part, role.layer, number) for number in numbers for part in parts]


def allowed_shapes(architecture: Architecture) -> dict[Role, Shape]:
    """Return the shapes of the weights that may be stored: the architecture's, and a tied head."""
    return architecture.shapes() | {Role(Kind.HEAD): (architecture.vocab_size, architecture.hidden_size)}


def stored_shape(role: Role, shapes: Mapping[Role, Shape], experts: int) -> Shape:
    member = shapes[members_of(role, 1)[0]]
    shape = (2 * member[0], *member[1:]) if role.part == GATE_UP else member
    return (experts, *shape) if is_stack(role) else shape


def _take_passthrough(family: Family, specs: Mapping[str, TensorSpec], found: Inventory) -> list[str]:
    """Returns the other names."""
    others: list[str] = []
    copies: dict[Role, list[str]] = defaultdict(list)
    for name in specs:
        role = family.passthrough_role(name)
        (copies[role] if role else others).append(name)
    for role, names in copies.items():
        kept, *spare = sorted(names, key=lambda name: (-specs[name].nbytes, name != role.part))
        found.passthrough[kept] = role
        found.duplicates.update(dict.fromkeys(spare, kept))
    return others


def _by_module(names: list[str], found: Inventory) -> dict[str, dict[str, str]]:
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        module, suffix = split_name(name)
        attention = module.removesuffix(".attn")
        if suffix in CACHE_PROJECTIONS and attention.endswith("self_attn"):  # ModelOpt keeps these with the projection
            module = f"{attention}.{CACHE_PROJECTIONS[suffix]}"
        elif suffix == _OUTPUT_SCALE and module.endswith((".q_proj", ".k_proj", ".v_proj")):
            suffix = f"{module.removesuffix('_proj')[-1]}_scale"
        if spare := modules[module].get(suffix):
            found.duplicates[spare] = name
        modules[module][suffix] = name
    return modules


def _are_alike(first: Mapping[str, str], second: Mapping[str, str], specs: Mapping[str, TensorSpec]) -> bool:
    return first.keys() == second.keys() and all(specs[first[suffix]] == specs[second[suffix]] for suffix in first)


def _checked(
    module: str,
    shape: Shape,
    tensors: dict[str, str],
    specs: Mapping[str, TensorSpec],
    formats: tuple[Format, ...],
) -> StoredWeight:
    activation_scales = {suffix: tensors.pop(suffix) for suffix in sorted(ACTIVATION_SUFFIXES & tensors.keys())}
    parts = {suffix: specs[name] for suffix, name in tensors.items()}
    # Only matrices can be quantized; the last format is the plain one.
    candidates = formats if len(shape) == 2 else formats[-1:]
    format = next((format for format in candidates if format.claims(parts)), None)
    if format is None:
        found = ", ".join(f"{tensors[suffix]} {spec}" for suffix, spec in parts.items())
        if len(shape) > 2 and len(parts) > 1:
            raise InputError(
                f"{module} holds a layer's experts quantized as one stack, which m3q does not read. "
                f"Export them one by one, or start from the unquantized model. Found: {found}."
            )
        raise InputError(f"{module} is incomplete, or in a format that m3q does not read. Found: {found}.")
    scheme = format.scheme_of(shape, parts)
    declared, format = format.declared_suffixes(scheme), scheme.format  # it may be a variant of the one that claimed
    layout = format.layout(shape, scheme, parts)
    if absent := next((suffix for suffix in (*layout, *declared) if suffix not in parts), None):
        raise InputError(f"{module}.{absent} is missing, and these {format.name} weights need it. {_RESTORE}")
    for suffix in sorted(parts):
        if suffix not in layout:
            raise InputError(f"{tensors[suffix]} does not belong beside {format.name} weights. {_RESTORE}")
        if parts[suffix] != layout[suffix]:
            raise InputError(
                f"{tensors[suffix]} is {parts[suffix]}, but config.json calls for {layout[suffix]}. {_RESTORE}"
            )
    return StoredWeight(module, shape, scheme, tensors, activation_scales)


class Method(NamedTuple):
    """How a server must read a matrix."""

    scheme: Scheme
    has_input_scale: bool = False
    unread: str = ""  # what a config declares, if it is no scheme of m3q's

    def __str__(self) -> str:
        return self.unread or f"{self.scheme}{' with an input scale' * self.has_input_scale}"


PLAIN_METHOD = Method(PLAIN)


@dataclass(frozen=True)
class ModelIndex:
    config: Mapping[str, Any]
    specs: Mapping[str, TensorSpec]
    family: Family  # with the names that go with the config's model class
    architecture: Architecture
    inventory: Inventory

    @classmethod
    def of(cls, config: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> "ModelIndex":
        family = served_family(config)
        return cls(config, specs, family, family.architecture(config), take_inventory(family, config, specs))

    @classmethod
    def open(cls, source: Source) -> "ModelIndex":
        config = require_known(source)  # before the headers, which may be many and far away
        return cls.of(config, source.specs())

    @property
    def total_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs.values())

    @property
    def vision_tensors(self) -> dict[str, str]:
        """Official name to the checkpoint's."""
        return {role.part: name for name, role in self.inventory.passthrough.items() if role.kind is Kind.VISION}

    def stored(self, role: Role) -> StoredWeight | None:
        holder = self.inventory.holder(role)
        return holder and self.inventory.weights[holder]

    def method(self, role: Role) -> Method | None:
        """Return the quantization method that a weight's tensors call for. None if they are missing or damaged."""
        if not (stored := self.stored(role)):
            return None
        return Method(stored.scheme, bool(INPUT_SUFFIXES & stored.activation_scales.keys()))

    def fused_methods(self, roles: Iterable[Role]) -> dict[Role, Method]:
        """`method` for matrices that one kernel runs. A scale for each row is one method, whatever their widths."""
        methods = {role: method for role in roles if (method := self.method(role))}
        sizes = {method.scheme.group_size for method in methods.values()}
        stored = filter(None, map(self.stored, methods))
        is_usual_group = len(sizes) == 1 and sizes <= set(GROUP_SIZES)
        if is_usual_group or any(each.scheme.group_size != each.shape[-1] for each in stored):
            return methods
        return {role: it._replace(scheme=replace(it.scheme, group_size=WHOLE_ROW)) for role, it in methods.items()}

    def bits(self, stored: StoredWeight) -> int:
        if stored.scheme == PLAIN:
            return 8 * DTYPES[self.specs[stored.tensors["weight"]].dtype].itemsize
        return stored.scheme.bits

    def bytes_of(self, stored: StoredWeight) -> int:
        return sum(self.specs[name].nbytes for name in (*stored.tensors.values(), *stored.activation_scales.values()))

    @cached_property
    def experts(self) -> list[StoredWeight]:
        return [stored for role, stored in self.inventory.weights.items() if role.kind is Kind.EXPERT]

    @property
    def packed_tables(self) -> dict[Role, StoredWeight]:
        """The head and the embedding, where they are quantized."""
        found = ((role, self.inventory.weights.get(role)) for role in (Role(Kind.HEAD), Role(Kind.EMBEDDING)))
        return {role: stored for role, stored in found if stored and stored.scheme != PLAIN}

    @property
    def is_coarse(self) -> bool:
        """Whether any expert is in a format that originals are not published in."""
        return any(stored.format.is_coarse for stored in self.experts)

    @property
    def expert_bits(self) -> float:
        return self._per_expert_weight(sum(self.bits(stored) * math.prod(stored.shape) for stored in self.experts))

    @property
    def stored_bits(self) -> float:
        return self._per_expert_weight(8 * sum(map(self.bytes_of, self.experts)))

    def bit_widths(self, layer: int) -> dict[str, list[int]]:
        """List a layer's bit widths as a manifest does. A damaged matrix has 0."""
        numbers = range(self.architecture.experts)
        found = ([self.stored(Role(Kind.EXPERT, part, layer, n)) for n in numbers] for part in (GATE, DOWN))
        gate_up, down = ([self.bits(stored) if stored else 0 for stored in column] for column in found)
        return {"gate_up_bits": gate_up, "down_bits": down}

    def _per_expert_weight(self, bits: int) -> float:
        return bits / max(sum(math.prod(stored.shape) for stored in self.experts), 1)
