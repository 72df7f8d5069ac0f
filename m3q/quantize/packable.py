"""Whether a model's matrices are made of their formats' whole blocks."""

import numpy as np

from m3q.configs.plan import DEFAULT_FORMAT, GROUP_SIZES, Plan
from m3q.errors import InputError
from m3q.formats.base import Shape
from m3q.formats.table import INT, format_named
from m3q.models.architecture import Architecture
from m3q.models.roles import TABLE_KINDS
from m3q.models.sizes import dense_schemes


def require_packable(architecture: Architecture, plan: Plan) -> None:
    """Refuse a shape that the plan's dense widths, or any width of its experts' format, cannot take."""
    if not (misfit := _misfit(architecture, plan, plan.group_size)):
        return
    if working := [size for size in GROUP_SIZES if not _misfit(architecture, plan, size)]:
        name, (rows, columns), _ = misfit
        fault = f"groups of {plan.group_size}. Use --group-size {working[-1]}."
    else:
        name, (rows, columns), block = _misfit(architecture, plan, GROUP_SIZES[0]) or misfit
        fault = f"blocks of {block[0]} × {block[1]}. Its sides must be multiples of those."
        fault += "" if plan.format == DEFAULT_FORMAT else f" Try --format {DEFAULT_FORMAT}."
    raise InputError(f"The {name} matrix is {rows} × {columns}, which does not pack in {fault}")


def _misfit(architecture: Architecture, plan: Plan, group_size: int) -> tuple[str, Shape, tuple[int, int]] | None:
    """The name, shape and block of the first matrix that does not pack."""
    matrices = [
        (f"{role.kind} {role.part}".strip(), architecture.other_shapes[role], INT.scheme(scheme.bits, group_size))
        for role, scheme in dense_schemes(architecture, plan).items()
    ]
    gate, experts = (architecture.expert_width, architecture.hidden_size), format_named(plan.format)
    for scheme in (experts.scheme(bits, group_size) for bits in experts.bit_widths):
        matrices += [("expert gate", gate, scheme), ("expert down", gate[::-1], scheme)]
    for name, shape, scheme in matrices:
        remainders = np.mod(shape, block := scheme.format.block(scheme))
        if any(remainders[1:] if name in TABLE_KINDS else remainders):  # a vocabulary may have any size
            return name, shape, block
    return None
