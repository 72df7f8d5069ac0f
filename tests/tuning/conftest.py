import pytest
import torch

from m3q.configs.effort import Tuning


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def triton_kernels():
    """Compiled on a GPU, and in Triton's interpreter on a CPU."""
    pytest.importorskip("triton")
    from m3q.tuning import triton_kernels

    return triton_kernels


@pytest.fixture
def tuning():
    return Tuning(scale_candidates=8, row_blocks=4, steps=12, batch_tokens=256)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
