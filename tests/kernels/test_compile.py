"""The CUDA sources compile with no GPU here. `benchmarks/compile_kernels.py` compiles them whole, for every card.

The time goes with the bit widths times the numbers of tiles, so each case has all of one and few of the other.
"""

import pytest

pytest.importorskip("cuda.bindings")

from m3q.formats.trellis.code import DEFAULT_CODEBOOK
from m3q.kernels import dense_backend, mixed_backend, trellis_backend, trellis_search
from m3q.kernels.blocks import short_tasks, staged_bytes
from m3q.kernels.nvrtc import HOPPER, compile_cubin

KIB = 1024
STATIC_SHARED_BYTES = 4 * KIB  # of `multiply_many`, with what the driver reserves


def assert_compiles(name, defines, capability, kernels):
    cubin = compile_cubin(name, defines | {"BF16": 1}, capability)
    assert all(kernel.encode() in cubin for kernel in kernels.split())


@pytest.mark.parametrize("capability", [HOPPER, (10, 0), (12, 0)], ids=str)
def test_integer_experts_compile_at_every_width(capability):
    given = mixed_backend.defines(128, capability == HOPPER) | {"MANY_TILES": 2}
    assert_compiles("mixed.cu", given, capability, "multiply_few multiply_many")
    assert_compiles("routing.cu", {}, capability, "group_slots sum_slots activate")


@pytest.mark.parametrize(("capability", "fewest_tiles"), [((8, 6), 10), (HOPPER, 2)], ids=str)
def test_trellis_experts_compile_with_every_spelling_of_wgmma(capability, fewest_tiles):
    given = trellis_backend.defines(DEFAULT_CODEBOOK, capability == HOPPER)
    kernels = "rotate_few rotate_many rotate_and_multiply multiply_few multiply_many"
    assert_compiles("trellis.cu", given | {"STEP_SIZES": 1 << 7, "FEWEST_TILES": fewest_tiles}, capability, kernels)


@pytest.mark.parametrize(("capability", "bits"), [(HOPPER, 5), ((12, 0), 6)], ids=str)
def test_dense_kernels_compile(capability, bits):
    given = dense_backend.defines(bits, 128, capability == HOPPER)
    assert_compiles("dense.cu", given, capability, "multiply_8 multiply_16 multiply_many add_up decode")


def test_search_compiles():
    assert b"search" in compile_cubin("trellis_search.cu", trellis_search.DEFINES | {"BF16": 0}, (12, 0))


@pytest.mark.parametrize(("is_hopper", "shared_bytes"), [(False, 99 * KIB), (True, 227 * KIB)])
def test_staged_inputs_fit_the_smallest_shared_memory(is_hopper, shared_bytes):
    experts = mixed_backend.defines(128, is_hopper), trellis_backend.defines(DEFAULT_CODEBOOK, is_hopper)
    for given in (*experts, *map(short_tasks, experts), dense_backend.defines(8, 128, is_hopper)):
        assert given.get("MANY_BLOCKS", 1) * (staged_bytes(given) + STATIC_SHARED_BYTES) <= shared_bytes


def test_compiler_errors_are_shown():
    with pytest.raises(RuntimeError, match="GROUP"):
        compile_cubin("mixed.cu", {"BF16": 1}, HOPPER)
