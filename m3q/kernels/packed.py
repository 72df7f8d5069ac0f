"""Quantized matrices as they are loaded: one shape, each its own bit width, all in one allocation."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from m3q.formats import bitstream, integer
from m3q.formats.base import Shape
from m3q.formats.trellis.code import RING_COLUMNS, RING_ROWS, code_for
from m3q.formats.trellis.weight import COLUMN_SCALE_DTYPE, ROW_SCALE_DTYPE, TrellisWeight


class PackedMatrices:
    """Symmetric integers. Each row is a bit stream of its own, so that stacking gate above up is joining them."""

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


class TrellisMatrices:
    """Trellis matrices. Gate goes above up, which has the same column scales."""

    def __init__(self, shape: Shape, widths: Sequence[float], codebook: str, device: torch.device) -> None:
        self.rows, self.columns = shape
        self.widths, self.codebook = tuple(widths), codebook
        self.codes = [code_for(codebook, bits) for bits in widths]
        self.starts = list(accumulate((int(self.rows * self.columns * bits) // 32 for bits in widths), initial=0))
        self.words = torch.empty(self.starts[-1], dtype=torch.int32, device=device)
        self.row_scales = torch.empty(len(widths), self.rows, dtype=ROW_SCALE_DTYPE, device=device)
        self.column_scales = torch.empty(len(widths), self.columns, dtype=COLUMN_SCALE_DTYPE, device=device)

    def weight(self, matrix: int) -> TrellisWeight:
        """Views of one matrix's tensors, which a loader copies into."""
        words = self.words[self.starts[matrix] : self.starts[matrix + 1]]
        rings = words.view(self.rows // RING_ROWS, self.columns // RING_COLUMNS, -1)
        return TrellisWeight(rings, self.row_scales[matrix], self.column_scales[matrix], self.codes[matrix])

    def decode(self, matrix: int) -> torch.Tensor:
        return self.weight(matrix).decode()
