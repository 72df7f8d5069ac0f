"""The modules that vLLM builds for a model's matrices, and the names by which it asks the config about each."""

from collections import defaultdict
from dataclasses import dataclass

from m3q.errors import with_count
from m3q.models.architecture import Architecture
from m3q.models.families.base import Family
from m3q.models.index import Inventory, is_stack
from m3q.models.roles import DENSE_KINDS, DOWN, GATE, GATE_UP, UP, Kind, Role

_FUSED_INTO = {**dict.fromkeys("qkv", "qkv_proj"), GATE: "gate_up_proj", UP: "gate_up_proj"}


@dataclass(frozen=True)
class ServedModule:
    prefix: str
    members: tuple[Role, ...]
    asked: tuple[str, ...]  # the names that stand for it where a config lists unfused modules

    @property
    def is_routed(self) -> bool:
        return self.members[0].kind is Kind.EXPERT

    @property
    def is_asked_fused(self) -> bool:
        """Whether a config must name it as vLLM does, since the names of its several members are not looked up."""
        return len(self.members) > 1 and self.asked == (self.prefix,)

    def groups(self, with_plugin: bool) -> list[tuple[Role, ...]]:
        """The sets of matrices that must each be stored one way. m3q's plugin lets experts and the indexer differ."""
        if not with_plugin:
            return [self.members]
        groups: dict[object, list[Role]] = defaultdict(list)
        for role in self.members:
            groups[role.kind, role.expert, role.part == DOWN].append(role)
        return [tuple(group) for group in groups.values()]


def served_modules(family: Family, architecture: Architecture) -> list[ServedModule]:
    members: dict[str, list[Role]] = defaultdict(list)
    for role, shape in architecture.shapes().items():
        if role.kind is Kind.EXPERT:
            members[f"{family.layers_prefix}.{role.layer}.{family.serving.block_name}.experts"].append(role)
        elif role.kind is Kind.HEAD or (role.kind in DENSE_KINDS | {Kind.INDEXER} and len(shape) == 2):
            parent, dot, own = family.name_of(role).rpartition(".")
            members[parent + dot + _FUSED_INTO.get(role.part, own)].append(role)

    def asked(prefix: str, roles: list[Role]) -> tuple[str, ...]:
        if (roles[0].kind, roles[0].part) == (Kind.DENSE_MLP, GATE) and not family.serving.asks_by_gate_and_up:
            return (prefix,)
        if roles[0].kind is not Kind.EXPERT:  # the indexer's rows join q, k and v, but vLLM never asks about them
            return tuple(family.name_of(role) for role in roles if role.kind is not Kind.INDEXER)
        # Releases differ in whether they ask by the checkpoint's names or by transformers'.
        parts = [family.name_of(role).rpartition(".")[2] for role in roles[:3]]
        return tuple(f"{prefix}.0.{part}" for part in dict.fromkeys([*parts, "gate_proj", "up_proj", "down_proj"]))

    return [ServedModule(prefix, tuple(roles), asked(prefix, roles)) for prefix, roles in members.items()]


def embedding_module(family: Family) -> ServedModule:
    """The one module beside `served_modules` that m3q's plugin may build quantized. A tied head is this module."""
    name = family.name_of(role := Role(Kind.EMBEDDING))
    return ServedModule(name, (role,), (name,))


def naming_faults(family: Family, inventory: Inventory) -> list[str]:
    """Tensors that m3q can place, and that vLLM would drop or trip over."""
    misnamed, unread = defaultdict(list), "is not under the name that vLLM reads"
    for role, stored in inventory.weights.items() if not family.serving.reads_every_spelling else ():
        if role.part == GATE_UP or is_stack(role):
            misnamed[role.kind, role.part, "holds several matrices that vLLM reads apart"].append(stored.module)
        elif stored.module != family.name_of(role):
            misnamed[role.kind, role.part, unread].append(stored.module)
        elif not role.is_bias and stored.module in stored.tensors.values():
            misnamed[role.kind, role.part, "lacks its .weight ending"].append(stored.module)
    for name, role in inventory.passthrough.items():
        if name != role.part:
            misnamed[role.kind, "", unread].append(name)
    faults = [f"{with_count(names)} {fault}." for (*_, fault), names in misnamed.items()]
    if spare := list(inventory.duplicates):
        faults.append(f"{with_count(spare)} is a second copy of {inventory.duplicates[spare[0]]}.")
    return faults
