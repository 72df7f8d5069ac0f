"""A plan, applied to a model's weights."""

from m3q.configs.plan import Plan
from m3q.configs.plan_file import DENSE_ROLES, Extent
from m3q.configs.scheme import PLAIN, Scheme
from m3q.models.architecture import Architecture
from m3q.models.roles import DOWN, Kind, Role


def extent_of(architecture: Architecture) -> Extent:
    def layers(kind: Kind) -> list[int]:
        return sorted({role.layer or 0 for role in architecture.layer_shapes if role.kind is kind})

    return Extent(architecture.moe_layers, architecture.experts, {name: layers(Kind(name)) for name in DENSE_ROLES})


def planned_scheme(plan: Plan, role: Role) -> Scheme:
    """The role may be gate and up together, but not a stack of experts."""
    if role.layer is not None and role.expert is not None:
        widths = plan.layers[role.layer]
        return Scheme((widths.down if role.part == DOWN else widths.gate_up)[role.expert], plan.group_size)
    return plan.dense_scheme(role.kind, role.layer or 0) if role.kind in DENSE_ROLES else PLAIN


def dense_schemes(architecture: Architecture, plan: Plan) -> dict[Role, Scheme]:
    """Of the matrices that the plan quantizes, routed experts apart."""
    return {role: scheme for role in architecture.layer_shapes if (scheme := planned_scheme(plan, role)) != PLAIN}
