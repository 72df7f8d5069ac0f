"""`Quantizer`: the values that a batch of matrices may take, and the factorization that all error feedback follows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType
from typing import Protocol

import torch

# Descent keeps positions as I16, with `half` codes at this value. Its step is bound by memory traffic,
# and F32 would add half to that.
FIXED_POINT_HALF = 2**14


class Quantized(Protocol):
    """One matrix, rounded."""

    def decode(self, dtype: torch.dtype = torch.float32) -> torch.Tensor: ...

    def split(self, rows: int) -> Sequence["Quantized"]:
        """Cut a stack of matrices, such as gate above up, into its members."""


class Quantizer(ABC):
    """A scalar quantizer: a weight is its group's scale times a code. A *position* is a weight over that scale."""

    group_size: int
    sweep_columns = 32  # that `sweep` takes at once

    @abstractmethod
    def scales(self, groups: torch.Tensor, importance: torch.Tensor, candidates: int) -> torch.Tensor:
        """Search for scales: `[batch, groups, group size, rows]` gives `[batch, groups, rows]`.

        `importance` is the Hessian's diagonal, `[batch, groups, group size]`. `candidates` is the effort to spend.
        """

    @abstractmethod
    def nearest(self, positions: torch.Tensor) -> torch.Tensor:
        """The nearest codes, for `[batch, any, any]`."""

    @abstractmethod
    def result(self, member: int, positions: torch.Tensor, scales: torch.Tensor) -> Quantized:
        """One matrix of the batch, from `[out, in]` positions and `[out, groups]` scales."""

    def sweep(
        self,
        targets: torch.Tensor,
        values: torch.Tensor,
        scales: torch.Tensor,
        factor: torch.Tensor,
        errors: torch.Tensor,
    ) -> None:
        """Round columns in turn, each error moving the `targets` of those that follow. Fills `errors`.

        `factor` is `[batch, columns, columns]`, strictly upper triangular; the rest are `[batch, columns, rows]`.
        """
        for index in range(values.shape[1]):
            column = slice(index, index + 1)
            codes = self.nearest(targets[:, column] / scales[:, column])
            errors[:, column] = values[:, column] - codes * scales[:, column]
            targets[:, index + 1 :].addcmul_(factor[:, index, index + 1 :, None], errors[:, column])


class FusedQuantizer(Quantizer):
    """One whose codes the tuning kernels know. They sweep faster, and can follow LDLQ with sign descent."""

    is_fp4: bool
    half: torch.Tensor  # F32 [batch]: a power of two that bounds each matrix's codes

    def __init__(self, group_size: int, half: torch.Tensor, kernels: ModuleType) -> None:
        self.group_size, self.half, self.kernels = group_size, half, kernels
        self.sweep_columns = kernels.SWEEP_COLUMNS

    @abstractmethod
    def spacing(self, positions: torch.Tensor) -> torch.Tensor:
        """The distance between the two codes around each position."""

    def sweep(
        self,
        targets: torch.Tensor,
        values: torch.Tensor,
        scales: torch.Tensor,
        factor: torch.Tensor,
        errors: torch.Tensor,
    ) -> None:
        self.kernels.sweep(targets, values, scales, factor, self.half, errors, self.is_fp4)

    def sign_step(self, state: Sequence[torch.Tensor], gradient: torch.Tensor, rates: Sequence[float]) -> None:
        """Move the positions and scales of `state` against the gradient's signs, and decode into its weights."""
        self.kernels.sign_step(*state, gradient, self.half, *rates, self.is_fp4)


def block_ldl(hessian: torch.Tensor, block: int) -> torch.Tensor:
    """`U - I` of `hessian = U D Uᵀ`, for `U` unit upper triangular and `D` diagonal, both in blocks of this size."""
    upper = _cholesky(hessian.flip(0, 1)).flip(0, 1).contiguous()
    if block == 1:
        return (upper / upper.diagonal()).triu_(1)
    count, factor = len(upper) // block, torch.zeros_like(upper)
    if count == 1:
        return factor
    # Nothing is above the first block, or right of the last.
    corners = upper.view(count, block, count, block).diagonal(dim1=0, dim2=2).permute(2, 0, 1)[1:]
    identity = torch.eye(block, device=upper.device).expand_as(corners)
    inverses = torch.linalg.solve_triangular(corners, identity, upper=True)
    products = upper.view(-1, count, block)[:-block, 1:].transpose(0, 1) @ inverses
    factor.view(-1, count, block)[:-block, 1:] = products.transpose(0, 1)
    factor.view(count, block, count, block).diagonal(dim1=0, dim2=2).zero_()
    return factor


def _cholesky(symmetric: torch.Tensor) -> torch.Tensor:
    """The lower factor. The argument may be overwritten."""
    if symmetric.is_cuda:
        return torch.linalg.cholesky(symmetric)
    from scipy.linalg import cholesky

    # torch would transpose it twice, which takes a CPU longer than the factorization.
    return torch.from_numpy(cholesky(symmetric.numpy().T, overwrite_a=True, check_finite=False).T)
