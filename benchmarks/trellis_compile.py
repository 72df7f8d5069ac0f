"""Compile the trellis kernels, whole, for every kind of card that m3q supports. It needs no GPU."""

import json
import time
from concurrent.futures import ProcessPoolExecutor

from m3q.formats.trellis.code import DEFAULT_CODEBOOK
from m3q.kernels import trellis_backend, trellis_search
from m3q.kernels.nvrtc import HOPPER, compile_cubin

CAPABILITIES = (8, 0), (8, 6), (8, 9), HOPPER, (10, 0), (12, 0), (12, 1)


def compile_for(capability: tuple[int, int]) -> dict[str, object]:
    """The assembler refuses a kernel whose static shared memory does not fit; the dynamic part is reported."""
    defines, started = trellis_backend.defines(DEFAULT_CODEBOOK, capability == HOPPER), time.perf_counter()
    compile_cubin("trellis.cu", defines | {"BF16": 1}, capability)
    compile_cubin("trellis_search.cu", trellis_search.DEFINES | {"BF16": 0}, capability)
    staged_kib = trellis_backend.staged_bytes(defines) / 1024
    return {"sm": "{}{}".format(*capability), "seconds": round(time.perf_counter() - started), "staged_kib": staged_kib}


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        for report in pool.map(compile_for, CAPABILITIES):
            print(json.dumps(report), flush=True)
