"""How far a quantized matrix may be from its source. The tuner stays within it, and `verify --source` checks it.

Error feedback moves weights wherever the Hessians say that it is free. Beside an outlier that can be further than
the weights' own size, where the second-order model, and the calibration text that it came from, no longer hold.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from m3q.formats.base import Scheme
from m3q.models.roles import GATE_UP

# Squared error relative to the squared weights, by bit width. Error feedback raises it to about half of these on
# purpose; a misplaced matrix or a doubled scale gives 1 or more.
LARGEST_ERROR = {2: 0.8, 3: 0.4, 4: 0.15, 5: 0.08, 6: 0.04, 8: 0.02}
_ABOVE_PLAIN_ROUNDING, _BELOW_MISPLACED = 1.05, 0.95
_TUNER_MARGIN = 0.98  # the tuner may hold the source in BF16
_PIECE = 1 << 22


class Damping(NamedTuple):
    """What is added to the diagonals of a matrix's two Hessians, whose mean is about one."""

    outputs: float = 0.0
    inputs: float = 0.0


# A matrix that strays is tuned again with each of these in turn, and at last rounded plainly. The output side goes
# first: the usual cause is a large row's error, pushed into small rows, and feedback between columns is worth more.
NO_DAMPING = Damping()
EXTRA_DAMPINGS = (Damping(1), Damping(4), Damping(16), Damping(256), Damping(256, 1), Damping(256, 16))


def relative_error(found: torch.Tensor, source: torch.Tensor) -> float:
    """Squared error relative to the squared weights, summed in F64 a piece at a time."""
    sums = torch.zeros(2, dtype=torch.float64, device=source.device)
    for ours, theirs in zip(found.flatten().split(_PIECE), source.flatten().split(_PIECE), strict=True):
        exact = theirs.double()
        sums += torch.stack([torch.dist(ours.double(), exact), exact.norm()]).square()
    error, whole = sums.tolist()
    return error / whole if whole else error


def largest_error(scheme: Scheme, fed_by: Iterable[Scheme] = ()) -> float:
    """`fed_by` is a routed down projection's gate and up: it makes up for their errors, and for earlier layers'."""
    bits = min([scheme.bits, *(min(other.bits, 4) for other in fed_by)])
    return next((limit for width, limit in reversed(LARGEST_ERROR.items()) if width <= bits), LARGEST_ERROR[2])


def plain_rounding_explains(error: float, source: torch.Tensor, scheme: Scheme) -> bool:
    """Whether the error is about plain rounding's, which an outlier in every group can raise past `LARGEST_ERROR`."""
    if not scheme.format.is_written or error > _BELOW_MISPLACED:
        return False
    plain = scheme.format.round_to_nearest(source, scheme).decode()
    return error <= _ABOVE_PLAIN_ROUNDING * relative_error(plain, source)


def strays(found: torch.Tensor, source: torch.Tensor, part: str, limit: float) -> bool:
    """Whether a tuned matrix is too far from its source. Gate and up are judged apart, as they are stored."""
    count = 2 if part == GATE_UP else 1
    halves = zip(found.chunk(count), source.chunk(count), strict=True)
    return not all(relative_error(*half) <= _TUNER_MARGIN * limit for half in halves)
