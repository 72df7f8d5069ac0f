"""A matrix in the trellis format: `diag(row_scales) · integers · Hadamard blocks · diag(column_scales)`."""

from dataclasses import dataclass
from functools import cache

import torch

from m3q.formats.trellis.code import RING_COLUMNS, RING_ROWS, Code, cached_codewords, from_rings, unpack

HADAMARD_SIZE = 128
ROW_SCALE_DTYPE, COLUMN_SCALE_DTYPE = torch.bfloat16, torch.float8_e4m3fn


def obstacle(rows: int, columns: int) -> str | None:
    """Why a matrix of this shape, or such a shard of one, cannot be a trellis."""
    if rows % RING_ROWS or columns % HADAMARD_SIZE or not rows * columns:
        return f"it is {rows} × {columns}, and a trellis needs multiples of {RING_ROWS} × {HADAMARD_SIZE}"
    return None


def layout(rows: int, columns: int, bits: float) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """The type and shape of each tensor of a `TrellisWeight`."""
    return {
        "rings": (torch.int32, (rows // RING_ROWS, columns // RING_COLUMNS, int(4 * bits))),
        "row_scales": (ROW_SCALE_DTYPE, (rows,)),
        "column_scales": (COLUMN_SCALE_DTYPE, (columns,)),
    }


@cache
def _hadamard(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < HADAMARD_SIZE:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.to(device, dtype)


def rotate(values: torch.Tensor) -> torch.Tensor:
    """Multiply each 128 of the last axis by Sylvester's Hadamard matrix, of ±1. Doing it twice multiplies by 128."""
    return (values.reshape(-1, HADAMARD_SIZE) @ _hadamard(values.dtype, values.device)).view(values.shape)


@dataclass(frozen=True)
class TrellisWeight:
    rings: torch.Tensor  # I32 [out / 4, in / 32, 4 × bits]
    row_scales: torch.Tensor  # BF16 [out]
    column_scales: torch.Tensor  # F8 E4M3 [in], which hold the rotation's signs
    code: Code

    def decode(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """`[out, in]`, in the original basis."""
        windows = unpack(self.rings, self.code)
        pairs = cached_codewords(self.code, windows.device).index_select(0, windows.flatten())
        integers = from_rings(pairs.view(*windows.shape[:2], -1))
        # The integers are rotated before they are scaled, which is exact even in TF32.
        return rotate(integers).mul_(self.column_scales.float()).mul_(self.row_scales.float()[:, None]).to(dtype)

    def split(self, rows: int) -> list["TrellisWeight"]:
        """Cut a stack of matrices, such as gate above up, into its members."""
        return [self.shard(slice(top, top + rows)) for top in range(0, len(self.row_scales), rows)]

    def shard(self, rows: slice = slice(None), columns: slice = slice(None)) -> "TrellisWeight":
        """A block of the matrix, such as a tensor-parallel rank's."""
        top, bottom, _ = rows.indices(len(self.row_scales))
        left, right, _ = columns.indices(len(self.column_scales))
        if top % RING_ROWS or left % HADAMARD_SIZE or obstacle(bottom - top, right - left):
            raise ValueError(f"Rows {top}:{bottom} and columns {left}:{right} cut a ring or a Hadamard block.")
        rings = self.rings[top // RING_ROWS : bottom // RING_ROWS, left // RING_COLUMNS : right // RING_COLUMNS]
        return TrellisWeight(rings, self.row_scales[top:bottom], self.column_scales[left:right], self.code)
