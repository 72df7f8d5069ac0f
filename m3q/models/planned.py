"""A plan, applied to a model's weights."""

from m3q.configs.plan import Plan
from m3q.configs.scheme import Scheme
from m3q.models.architecture import Architecture
from m3q.models.roles import DENSE_KINDS, DOWN, Role


def packed_schemes(architecture: Architecture, plan: Plan) -> dict[Role, Scheme]:
    """The scheme of each of the architecture's weights that the plan quantizes."""
    schemes = {}
    for role in architecture.shapes():
        if role.layer is not None and role.expert is not None:
            widths = plan.layers[role.layer]
            schemes[role] = Scheme((widths.down if role.part == DOWN else widths.gate_up)[role.expert], plan.group_size)
        elif role.kind in DENSE_KINDS and plan.dense_scheme:
            schemes[role] = plan.dense_scheme
    return schemes
