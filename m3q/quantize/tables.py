"""Quantize the head and the embedding, a block of rows at a time."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from m3q.models.model import TABLE_ROWS, Model
from m3q.models.roles import TABLE_KINDS, Role
from m3q.quantize.device import kernels_for
from m3q.quantize.engine import PLAINLY_ROUNDED_BITS, tune_matrix
from m3q.quantize.job import Job
from m3q.quantize.output import Matrix


def quantize_tables(
    job: Job, model: Model, matrices: Mapping[Role, Matrix], head_hessian: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    """Return the packed tensors of the tables among `matrices`. Given its input Hessian, a narrow head gets LDLQ."""
    kernels, tuning, tensors = kernels_for(job.device), job.preset.tuning, dict[str, torch.Tensor]()
    for role, (module, scheme) in ((role, matrices[role]) for role in matrices if role.kind in TABLE_KINDS):
        format, blocks = scheme.format, defaultdict(list)
        for rows in model.weight(role).split(TABLE_ROWS):
            weight = rows.to(job.device)
            if tuning and head_hessian is not None and scheme.bits < PLAINLY_ROUNDED_BITS:
                rounded = tune_matrix(weight, role, scheme, head_hessian, [], tuning, kernels)
            else:
                rounded = format.round_to_nearest(weight, scheme, kernels)
            for suffix, part in format.encode(rounded).items():
                blocks[suffix].append(part.cpu())
        tensors |= {f"{module}.{key}": torch.cat(parts, format.axes(key)[0] or 0) for key, parts in blocks.items()}
    return tensors
