"""Find which of the source's experts a pruned checkpoint kept. They are renumbered, and keep their router rows."""

import torch

from m3q.errors import InputError
from m3q.formats.base import Shape
from m3q.models.architecture import Architecture
from m3q.models.model import Model
from m3q.models.roles import Kind, Role


def pruned_shapes(architecture: Architecture, experts: int) -> dict[Role, Shape]:
    """The shapes that a model would have with no more than so many experts in each layer."""
    return {
        role: (min(experts, shape[0]), *shape[1:]) if role.kind is Kind.ROUTER else shape
        for role, shape in architecture.shapes().items()
        if role.expert is None or role.expert < experts
    }


def kept_experts(model: Model, source: Model, layer: int, columns: torch.Tensor | None) -> list[int]:
    """For each of the layer's experts, its number in the source. `columns` are any scales moved from the norm."""
    role = Role(Kind.ROUTER, "weight", layer)
    found, before = model.weight(role).double(), source.weight(role).double()
    # A router that missed the scales still shows its experts, and is reported for that alone.
    forms = [before] if columns is None else [before * columns, before]
    nearest = min((torch.cdist(found, form).min(1) for form in forms), key=lambda each: each.values.sum().item())
    kept, name = nearest.indices.tolist(), model.module_name(role)
    if len(set(kept)) < len(kept):
        raise InputError(
            f"{name} (the router) has rows that are not the source's, so its experts cannot be traced. "
            "Check that this is its source, or measure it with `m3q eval --tasks kl`."
        )
    schema = model.family.schema
    groups = schema.size(schema.complete(model.checkpoint.config), "expert_groups", default=1)
    moves = {(number * groups // len(found), origin * groups // len(before)) for number, origin in enumerate(kept)}
    if len(moves) > groups:
        raise InputError(
            f"{name} (the router) chooses among {groups} groups of experts, and pruning moved experts between them. "
            "Prune as many from each group."
        )
    return kept
