"""Compile the CUDA kernels, whole, for every kind of card that m3q supports. It needs no GPU."""

import json
import time
from concurrent.futures import ProcessPoolExecutor

from m3q.configs.plan import INTEGER_BIT_WIDTHS
from m3q.formats.trellis.code import DEFAULT_CODEBOOK
from m3q.kernels import dense_backend, mixed_backend, trellis_backend, trellis_search
from m3q.kernels.blocks import short_tasks, staged_bytes
from m3q.kernels.nvrtc import HOPPER, compile_cubin

CAPABILITIES = (8, 0), (8, 6), (8, 9), HOPPER, (10, 0), (12, 0), (12, 1)


def compile_for(capability: tuple[int, int]) -> dict[str, object]:
    """The assembler refuses a kernel whose static shared memory does not fit; the dynamic part is reported."""
    is_hopper, started = capability == HOPPER, time.perf_counter()
    trellis, mixed = trellis_backend.defines(DEFAULT_CODEBOOK, is_hopper), mixed_backend.defines(128, is_hopper)
    products = [("trellis.cu", trellis), ("trellis.cu", short_tasks(trellis))]
    products += [("mixed.cu", mixed), ("mixed.cu", short_tasks(mixed))]
    products += [("dense.cu", dense_backend.defines(bits, 128, is_hopper)) for bits in INTEGER_BIT_WIDTHS]
    for name, defines in (*products, ("routing.cu", {})):
        compile_cubin(name, defines | {"BF16": 1}, capability)
    compile_cubin("trellis_search.cu", trellis_search.DEFINES | {"BF16": 0}, capability)
    staged_kib = max(staged_bytes(defines) for _, defines in products) / 1024
    return {"sm": "{}{}".format(*capability), "seconds": round(time.perf_counter() - started), "staged_kib": staged_kib}


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        for report in pool.map(compile_for, CAPABILITIES):
            print(json.dumps(report), flush=True)
