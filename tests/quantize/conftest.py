import pytest
import torch

from m3q.configs.recipe import Tuning


@pytest.fixture
def tuning():
    return Tuning(scale_candidates=8, row_blocks=4, steps=12, cpu_steps=1, batch_tokens=256)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
