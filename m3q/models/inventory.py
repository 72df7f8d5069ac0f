"""Account for every tensor of a checkpoint: give it a role, and hold it against the config. Headers only."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from m3q.errors import InputError
from m3q.formats.spec import Shape, Storage, TensorSpec
from m3q.formats.table import ACTIVATION_SUFFIXES, WEIGHT_SUFFIXES, storages
from m3q.models.family import Family
from m3q.models.roles import GATE, GATE_UP, PASSENGER_KINDS, UP, Kind, Role

_RESTORE = "Download the checkpoint again, or restore its own config.json."


@dataclass(frozen=True)
class StoredWeight:
    module: str
    shape: Shape  # once decoded
    storage: Storage
    tensors: Mapping[str, str]  # suffix to full name


@dataclass(frozen=True)
class Inventory:
    weights: Mapping[Role, StoredWeight]
    passengers: tuple[str, ...]  # vision and draft tensors
    activation_scales: tuple[str, ...]


def split_name(name: str) -> tuple[str, str]:
    """Module and suffix. A bare parameter, such as the routing bias, counts as its own module's `weight`."""
    module, _, suffix = name.rpartition(".")
    return (module, suffix) if suffix in WEIGHT_SUFFIXES | ACTIVATION_SUFFIXES else (name, "weight")


def take_inventory(family: Family, config: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> Inventory:
    architecture = family.architecture(config)
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in specs:
        module, suffix = split_name(name)
        modules[module][suffix] = name

    quantization = config.get("quantization_config")
    formats = storages(quantization if isinstance(quantization, Mapping) else {})
    needed = architecture.shapes()
    shapes = {Role(Kind.HEAD): needed[Role(Kind.EMBEDDING)], **needed}  # a tied head may be stored as well
    held_by: dict[Role, str] = {}
    weights: dict[Role, StoredWeight] = {}
    passengers: list[str] = []
    activation_scales: list[str] = []
    for module, tensors in modules.items():
        role = family.role_of(module)
        if role and role.kind in PASSENGER_KINDS:
            passengers += tensors.values()
            continue
        members = _members(role, architecture.experts) if role else []
        if role is None or not all(member in shapes for member in members):
            raise InputError(
                f"{next(iter(tensors.values()))} has no place in the {family.title} model that config.json "
                f"describes, and leaving it out could change the results. {_RESTORE}"
            )
        for member in members:
            if held_by.setdefault(member, module) != module:
                raise InputError(f"{held_by[member]} and {module} are the same weight. Remove one of them.")
        activation_scales += [tensors.pop(suffix) for suffix in sorted(ACTIVATION_SUFFIXES & tensors.keys())]
        shape = _stored_shape(role, shapes[members[0]], architecture.experts)
        weights[role] = _checked(module, shape, tensors, specs, formats)

    if absent := [role for role in needed if role not in held_by]:
        more = f" and {len(absent) - 1:,} more weights" if absent[1:] else ""
        raise InputError(f"The checkpoint lacks {family.name_of(absent[0])}{more}. {_RESTORE}")
    return Inventory(weights, tuple(passengers), tuple(activation_scales))


def is_stack(role: Role) -> bool:
    return role.kind is Kind.EXPERT and role.expert is None


def _members(role: Role, experts: int) -> list[Role]:
    """The single matrices inside a weight that may be fused, stacked or both."""
    parts = (GATE, UP) if role.part == GATE_UP else (role.part,)
    numbers = range(experts) if is_stack(role) else (role.expert,)
    return [Role(role.kind, part, role.layer, number) for number in numbers for part in parts]


def _stored_shape(role: Role, member: Shape, experts: int) -> Shape:
    shape = (2 * member[0], *member[1:]) if role.part == GATE_UP else member
    return (experts, *shape) if is_stack(role) else shape


def _checked(
    module: str,
    shape: Shape,
    tensors: Mapping[str, str],
    specs: Mapping[str, TensorSpec],
    formats: tuple[Storage, ...],
) -> StoredWeight:
    parts = {suffix: specs[name] for suffix, name in tensors.items()}
    # Only matrices can be quantized; the last format is the plain one.
    candidates = formats if len(shape) == 2 else formats[-1:]
    storage = next((storage for storage in candidates if storage.claims(parts)), None)
    if storage is None:
        found = ", ".join(f"{tensors[suffix]} {spec}" for suffix, spec in parts.items())
        known = ", ".join(storage.name for storage in candidates)
        raise InputError(f"{module} is incomplete, or in none of these formats: {known}. Found: {found}.")
    layout = storage.layout(shape, parts)
    for suffix in sorted(layout.keys() | parts.keys()):
        if suffix not in parts:
            raise InputError(f"{module}.{suffix} is missing, and {storage.name} weights need it. {_RESTORE}")
        if suffix not in layout:
            raise InputError(f"{tensors[suffix]} does not belong beside {storage.name} weights. {_RESTORE}")
        if parts[suffix] != layout[suffix]:
            raise InputError(
                f"{tensors[suffix]} is {parts[suffix]}, but config.json calls for {layout[suffix]}. {_RESTORE}"
            )
    return StoredWeight(module, shape, storage, tensors)
