"""A checkpoint as its config and headers describe it. It may be damaged, not yet downloaded, or not yet written."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from m3q.checkpoint.reader import read_config
from m3q.checkpoint.source import Source
from m3q.configs.scheme import PLAIN, Number, Scheme
from m3q.formats.plain import Plain
from m3q.formats.spec import DTYPES, TensorSpec
from m3q.formats.table import INPUT_SUFFIXES
from m3q.models.architecture import Architecture
from m3q.models.family import Family
from m3q.models.inventory import Inventory, StoredWeight, take_inventory, with_side_file
from m3q.models.roles import DOWN, GATE, Kind, Role
from m3q.models.table import family_of, served_family


class Method(NamedTuple):
    """How a server must read a matrix."""

    storage: str
    scheme: Scheme
    has_input_scale: bool = False

    def __str__(self) -> str:
        text = self.storage if self.storage.startswith(str(self.scheme)) else f"{self.storage}, {self.scheme}"
        return f"{text} with an input scale" if self.has_input_scale else text


PLAIN_METHOD = Method(Plain.name, PLAIN)


@dataclass(frozen=True)
class Survey:
    config: Mapping[str, Any]
    specs: Mapping[str, TensorSpec]
    family: Family  # with the names that go with the config's model class
    architecture: Architecture
    inventory: Inventory

    @classmethod
    def of(cls, config: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> "Survey":
        family = served_family(config)
        return cls(config, specs, family, family.architecture(config), take_inventory(family, config, specs))

    @classmethod
    def open(cls, source: Source) -> "Survey":
        config = read_config(source.folder)
        family_of(config)  # before the headers, which may be many and far away
        return cls.of(with_side_file(config, source.folder), source.specs())

    @property
    def total_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs.values())

    @property
    def vision_tensors(self) -> dict[str, str]:
        """Official name to the checkpoint's."""
        return {role.part: name for name, role in self.inventory.passengers.items() if role.kind is Kind.VISION}

    def stored(self, role: Role) -> StoredWeight | None:
        holder = self.inventory.holder(role)
        return holder and self.inventory.weights[holder]

    def method(self, role: Role) -> Method | None:
        """What the tensors call for. None if they are missing or damaged."""
        if not (stored := self.stored(role)):
            return None
        return Method(stored.storage.name, stored.scheme, bool(INPUT_SUFFIXES & stored.activation_scales.keys()))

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
    def is_coarse(self) -> bool:
        """FP8 does not count: MiniMax publishes its originals that way."""
        return any(stored.scheme.number in (Number.INTEGER, Number.NVFP4, Number.MXFP4) for stored in self.experts)

    @property
    def expert_bits(self) -> float:
        return self._per_expert_weight(sum(self.bits(stored) * math.prod(stored.shape) for stored in self.experts))

    @property
    def stored_bits(self) -> float:
        return self._per_expert_weight(8 * sum(map(self.bytes_of, self.experts)))

    def widths(self, layer: int) -> dict[str, list[int]]:
        """As a manifest lists them. A damaged matrix has 0."""
        numbers = range(self.architecture.experts)
        found = ([self.stored(Role(Kind.EXPERT, part, layer, n)) for n in numbers] for part in (GATE, DOWN))
        gate_up, down = ([self.bits(stored) if stored else 0 for stored in column] for column in found)
        return {"gate_up_bits": gate_up, "down_bits": down}

    def _per_expert_weight(self, bits: int) -> float:
        return bits / max(sum(math.prod(stored.shape) for stored in self.experts), 1)
