"""The CUDA sources compile for our users' cards, with no GPU here. Only SM90's have been run."""

import pytest

pytest.importorskip("cuda.bindings")

from m3q.kernels.mixed_backend import defines
from m3q.kernels.nvrtc import HOPPER, compile_cubin


@pytest.mark.parametrize("capability", [HOPPER, (10, 0), (12, 0)], ids=str)
def test_every_kernel_compiles(capability):
    given = defines(128, capability == HOPPER) | {"BF16": 1}
    both = compile_cubin("mixed.cu", given, capability) + compile_cubin("routing.cu", given, capability)
    assert all(name in both for name in (b"multiply_few", b"multiply_many", b"group_slots", b"sum_slots", b"activate"))


def test_compiler_errors_are_shown():
    with pytest.raises(RuntimeError, match="GROUP"):
        compile_cubin("mixed.cu", {"BF16": 1}, HOPPER)
