"""A checkpoint seen as a model: decoded weights by role, in any layout and storage format."""

from dataclasses import dataclass
from pathlib import Path

import torch

from m3q.checkpoint.reader import CPU, Checkpoint, read_config
from m3q.errors import InputError
from m3q.models.architecture import Architecture
from m3q.models.family import Family
from m3q.models.inventory import Inventory, StoredWeight, take_inventory
from m3q.models.roles import GATE, GATE_UP, UP, Kind, Role
from m3q.models.table import family_of


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    family: Family
    architecture: Architecture
    inventory: Inventory

    @classmethod
    def open(cls, folder: Path) -> "Model":
        family = family_of(read_config(folder))
        checkpoint = Checkpoint.open(folder)
        specs = {name: tensor.spec for name, tensor in checkpoint.tensors.items()}
        inventory = take_inventory(family, checkpoint.config, specs)
        return cls(checkpoint, family, family.architecture(checkpoint.config), inventory)

    def weight(self, role: Role, device: torch.device = CPU) -> torch.Tensor:
        """Decoded, and refused unless finite. Gate and up are joined on request; stacks are read in part."""
        weights = self.inventory.weights
        if role in weights:
            return self._decode(weights[role], device)
        if (stack := role._replace(expert=None)) in weights:
            return self._decode(weights[stack], device, role.expert)
        if role.part == GATE_UP:
            return torch.cat([self.weight(role._replace(part=part), device) for part in (GATE, UP)])
        if role.kind is Kind.HEAD:
            return self.weight(Role(Kind.EMBEDDING), device)
        raise KeyError(role)

    def module_name(self, role: Role) -> str:
        """The checkpoint's own name for a weight, or the official one for a member of a stack."""
        stored = self.inventory.weights.get(role)
        return stored.module if stored else self.family.name_of(role)

    def passenger(self, name: str) -> torch.Tensor:
        """A vision or draft tensor, as it is stored."""
        tensor = self.checkpoint.read(name)
        return require_finite(tensor, name) if tensor.is_floating_point() and tensor.itemsize > 1 else tensor

    def _decode(self, stored: StoredWeight, device: torch.device, index: int | None = None) -> torch.Tensor:
        read = self.checkpoint.read
        parts = {suffix: read(name, device, index=index) for suffix, name in stored.tensors.items()}
        return require_finite(stored.storage.decode(parts), " or ".join(stored.tensors.values()))


def is_finite(tensor: torch.Tensor) -> bool:
    # The extremes carry any NaN or infinity, and finding them makes no copy.
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def require_finite(weight: torch.Tensor, name: str) -> torch.Tensor:
    if not is_finite(weight):
        raise InputError(f"{name} holds NaN or infinite values. The source is damaged: download it again.")
    return weight
