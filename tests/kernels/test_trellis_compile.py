"""The trellis kernels compile with no GPU here. `benchmarks/trellis_compile.py` compiles them whole, for every card."""

import pytest

pytest.importorskip("cuda.bindings")

from m3q.formats.trellis.code import DEFAULT_CODEBOOK
from m3q.kernels import trellis_backend, trellis_search
from m3q.kernels.nvrtc import HOPPER, compile_cubin

KIB = 1024
STATIC_SHARED_BYTES = 4 * KIB  # of `multiply_many`, with what the driver reserves


@pytest.mark.parametrize(("capability", "shared_bytes"), [((8, 6), 99 * KIB), (HOPPER, 227 * KIB)], ids=str)
def test_serving_kernels_compile_within_shared_memory(capability, shared_bytes):
    given = trellis_backend.defines(DEFAULT_CODEBOOK, capability == HOPPER)
    assert trellis_backend.staged_bytes(given) + STATIC_SHARED_BYTES <= shared_bytes
    one_width = {"STEP_SIZES": 1 << 7, "FEWEST_TILES": given["MANY_TILES"], "BF16": 1}  # all take half a minute
    cubin = compile_cubin("trellis.cu", given | one_width, capability)
    assert all(name in cubin for name in (b"rotate_few", b"rotate_many", b"multiply_few", b"multiply_many"))


def test_search_compiles():
    assert b"search" in compile_cubin("trellis_search.cu", trellis_search.DEFINES | {"BF16": 0}, (12, 0))
