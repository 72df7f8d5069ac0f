"""Second moments of activations and gradients. They say which rounding errors matter."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_TINY = torch.finfo(torch.float32).tiny
_ROWS_AT_ONCE = 16384
_STRIP = 256  # a CPU computes only the strips on and above a symmetric matrix's diagonal


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Compute `left.T @ right` in F32: Hessians summed in BF16 are not positive definite."""
    if left.is_cuda and left.dtype == torch.bfloat16:
        return torch.mm(left.T, right, out_dtype=torch.float32)
    return left.T.float() @ right.float()


def gram(rows: torch.Tensor) -> torch.Tensor:
    size = rows.shape[1]
    if rows.is_cuda or size <= _STRIP:
        return product(rows, rows)
    result = rows.new_empty(size, size, dtype=torch.float32)
    for start in range(0, size, _STRIP):
        strip = product(rows[:, start : start + _STRIP], rows[:, start:])
        result[start : start + _STRIP, start:], result[start:, start : start + _STRIP] = strip, strip.T
    return result


def direction_gram(rows: torch.Tensor) -> torch.Tensor:
    """The second moment of the rows' directions. Lengths of gradients vary so much that a few would decide all."""
    total = torch.zeros(rows.shape[1], rows.shape[1], device=rows.device)
    for piece in rows.split(_ROWS_AT_ONCE):
        total += gram(torch.nn.functional.normalize(piece.float(), dim=1, eps=_TINY).to(rows.dtype))
    return total


def mean_diagonal(hessian: torch.Tensor) -> torch.Tensor:
    return hessian.diagonal().mean().clamp_min(_TINY)


def damped(hessian: torch.Tensor, damping: float) -> torch.Tensor:
    """Scale to a mean diagonal of one, and add `damping` to the diagonal: other text has other Hessians."""
    result = hessian / mean_diagonal(hessian)
    # The proportional part covers rounding errors between very large channels.
    result.diagonal().mul_(1.01).add_(damping)
    return result


def with_extra_damping(hessian: torch.Tensor, damping: float) -> torch.Tensor:
    """Damp again a Hessian that is damped already. With a `damping` of 0 it is returned as it is."""
    return damped(hessian, damping) if damping else hessian


@contextmanager
def fast_f32_products() -> Iterator[None]:
    """TF32 on a GPU: ample for steering a rounding, and seven times as fast. Routers must not run under it."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, True
    try:
        yield
    finally:
        matmul.allow_tf32 = before
