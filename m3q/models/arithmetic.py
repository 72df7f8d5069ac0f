"""How torch multiplies F32 matrices on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def onednn_products() -> Iterator[None]:
    """Multiply with oneDNN where that is exact. On AMD's AVX-512 it is thrice as fast as MKL."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    # This is torch's only switch to oneDNN. It allows rounding, which only AMX and Arm's cores make use of.
    if torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cpu._is_amx_tile_supported():
        matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before
