"""The search on a GPU finds the rings that the search on a CPU does."""

import pytest
import torch

from m3q.formats.trellis.code import BIT_WIDTHS, CODEBOOKS, code_for
from m3q.formats.trellis.encode import quantize
from m3q.formats.trellis.viterbi import cpu_search
from tests.formats.test_trellis import searched

pytest.importorskip("cuda.bindings")

from m3q.kernels.trellis_search import cuda_search

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("codebook", CODEBOOKS)
def test_all_widths_in_one_launch_match_the_cpu(codebook, monkeypatch):
    torch.manual_seed(0)
    codes = [code_for(codebook, bits) for bits in BIT_WIDTHS]
    targets, doublings = searched(codes, 21, lists=2)
    expected = cpu_search(targets, doublings, codes)
    assert torch.equal(cuda_search(targets.cuda(), doublings.cuda(), codes).cpu(), expected)
    # With little scratch memory, each block takes several groups of rings in turn.
    monkeypatch.setattr("m3q.kernels.trellis_search._SCRATCH_BYTES", 2**25)
    assert torch.equal(cuda_search(targets.cuda(), doublings.cuda(), codes).cpu(), expected)


def test_ldlq_on_a_gpu_loses_what_it_does_on_a_cpu():
    torch.manual_seed(0)
    weights, mixing = torch.randn(3, 256, 256), torch.randn(256, 256) * torch.logspace(0, -2, 256)[:, None]
    hessian = mixing.T @ mixing / 28 + 0.05 * torch.eye(256)

    def losses(device, search):
        hessians = [hessian.to(device)]
        found = quantize(list(weights.to(device)), hessians, hessians, [2.5, 4, 8], search=search)
        errors = torch.stack([each.decode().cpu() for each in found]) - weights
        return (hessian @ errors @ hessian * errors).sum((1, 2))

    assert torch.allclose(losses("cuda", cuda_search), losses("cpu", cpu_search), rtol=0.05)
