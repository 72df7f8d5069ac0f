import pytest
import torch

from m3q.models.arithmetic import onednn_products


@pytest.mark.parametrize("shape", [(1, 1024, 4096), (300, 1024, 1024), (4, 64, 512, 96)])
def test_products_keep_all_of_f32s_precision(shape):
    *batch, rows, inner, columns = shape
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(*batch, *size, generator=generator) for size in ((rows, inner), (inner, columns)))
    exact = left.double() @ right.double()
    with onednn_products():
        found = left @ right
    assert (found - exact).norm() < 1e-5 * exact.norm()  # BF16 would give 2e-3
