"""The factorization of a Hessian from which every format's error feedback follows."""

import torch


def block_ldl(hessian: torch.Tensor, block: int) -> torch.Tensor:
    """`U - I` of `hessian = U D Uᵀ`, for `U` unit upper triangular and `D` diagonal, both in blocks of this size."""
    upper = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1).contiguous()
    if block == 1:
        return (upper / upper.diagonal()).triu_(1)
    count = len(upper) // block
    corners = upper.view(count, block, count, block).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    identity = torch.eye(block, device=upper.device).expand_as(corners)
    inverses = torch.linalg.solve_triangular(corners, identity, upper=True)
    factor = (upper.view(-1, count, block).transpose(0, 1) @ inverses).transpose(0, 1).flatten(1)
    factor.view(count, block, count, block).diagonal(dim1=0, dim2=2).zero_()
    return factor
