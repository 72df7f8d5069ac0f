"""A stranger's decoder of the trellis format."""

import re
from pathlib import Path

import numpy as np

PAGE = Path(__file__).parents[2] / "docs" / "formats.md"


def decode_as_the_page_says(rings, row_scales, column_scales, codebook):
    """Written from `docs/formats.md` alone, with the table of codebooks read from it. It uses nothing of m3q."""
    step = rings.shape[2] // 2
    if step != 16:
        table = re.findall(rf"^\| `{codebook}` \| ([\d.]+) \| (\d+) \| `(0x\w+)`", PAGE.read_text("utf-8"), re.M)
        window_bits, multiplier = next((int(w), int(m, 16)) for bits, w, m in table if 2 * float(bits) == step)
    integers = np.zeros((len(row_scales), len(column_scales)))
    for i, j in np.ndindex(rings.shape[:2]):
        ring = int.from_bytes(rings[i, j].astype("<i4").tobytes(), "little")
        for t in range(64):
            onward = (ring | ring << 64 * step) >> t * step
            if step == 16:
                pair = np.frombuffer((onward % 2**16).to_bytes(2, "little"), np.int8)
            else:
                hashed = onward % 2**window_bits * multiplier % 2**32
                b0, b1, b2, b3 = np.frombuffer(hashed.to_bytes(4, "little"), np.int8).tolist()
                pair = b0 + b2 - b3, b1 + b2 + b3
            column = 32 * j + 2 * (t // 4)
            integers[4 * i + t % 4, column : column + 2] = pair
    hadamard = np.array([[(-1) ** (a & b).bit_count() for b in range(128)] for a in range(128)])
    rotated = (integers.reshape(-1, 128) @ hadamard).reshape(integers.shape)
    return row_scales[:, None] * rotated * column_scales
