"""Symmetric integer matrices as they are loaded: one shape, each its own width, all in one allocation."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from m3q.formats import bitstream, integer
from m3q.formats.base import Shape


class PackedMatrices:
    """Each row is a bit stream of its own, so that stacking matrices, such as gate above up, is joining them."""

    def __init__(self, shape: Shape, widths: Sequence[int], group_size: int, device: torch.device) -> None:
        self.rows, self.columns = shape
        self.widths, self.group_size = tuple(widths), group_size
        self.starts = list(accumulate((self.rows * self.columns * bits // 32 for bits in widths), initial=0))
        self.words = torch.empty(self.starts[-1], dtype=torch.int32, device=device)
        self.scales = torch.empty(
            len(widths), self.rows, self.columns // group_size, dtype=torch.float16, device=device
        )

    def words_of(self, matrix: int) -> torch.Tensor:
        """`[rows, columns × bits / 32]`."""
        return self.words[self.starts[matrix] : self.starts[matrix + 1]].view(self.rows, -1)

    def codes(self, matrix: int) -> torch.Tensor:
        """U8 `[rows, columns]`: each code plus 2^(bits - 1)."""
        return bitstream.unpack(self.words_of(matrix), self.widths[matrix])

    def decode(self, matrix: int) -> torch.Tensor:
        return integer.decode(self.codes(matrix).float().sub_(2 ** (self.widths[matrix] - 1)), self.scales[matrix])
