"""The Triton kernels against the torch ones, on shapes that leave partial tiles."""

import pytest
import torch

from m3q.configs.plan import BIT_WIDTHS, GROUP_SIZES
from m3q.formats import nvfp4
from m3q.formats.integer import best_scales, half_ranges, nearest_codes
from m3q.kernels import tuning_torch
from m3q.models.activation import Activation


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def share_that_differs(left, right):
    return 1 - torch.isclose(left.float(), right.float(), rtol=1e-4, atol=1e-5).float().mean().item()


@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_scale_search_agrees_and_beats_plain_rounding(triton_kernels, device, group_size):
    groups, half = torch.randn(4, 3, group_size, 40, device=device), half_ranges(BIT_WIDTHS, device)
    groups[:, 0, :, 0] = 0
    importance = torch.rand(4, 3, group_size, device=device)
    expected, found = (best_scales(groups, importance, half, 9, k) for k in (tuning_torch, triton_kernels))
    assert share_that_differs(found, expected) < 0.01

    def errors(scales):
        misses = groups - nearest_codes(groups / scales.unsqueeze(2), half.view(4, 1, 1, 1)) * scales.unsqueeze(2)
        return (misses.square() * importance.unsqueeze(-1)).sum((1, 2, 3))

    plain = tuning_torch.search_scales(groups, importance, half, torch.ones(4, 1, device=device))
    assert (errors(found)[:3] < 0.95 * errors(plain)[:3]).all()


@pytest.mark.parametrize(("columns", "is_fp4"), [(32, False), (96, False), (32, True)])
def test_sweep_agrees(triton_kernels, device, columns, is_fp4):
    values, half = torch.randn(4, 128, 6, device=device), half_ranges(BIT_WIDTHS, device)
    scales = (torch.rand_like(values) + 1) * torch.randn_like(values).sign() / half.view(4, 1, 1)
    coupling = (torch.randn(4, 128, 128, device=device) * 0.05).triu(1)
    tile, results = slice(32, 32 + columns), []
    for kernels in (tuning_torch, triton_kernels):
        targets, errors = values.clone(), torch.full_like(values, 99.0)
        kernels.sweep(
            targets[:, tile], values[:, tile], scales[:, tile], coupling[:, tile, tile], half, errors[:, tile], is_fp4
        )
        results.append((targets, errors))
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)
    assert not torch.equal(results[0][0], values)


@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_sign_step_agrees(triton_kernels, device, group_size):
    half, dtype = half_ranges(BIT_WIDTHS, device), torch.bfloat16 if device.type == "cuda" else torch.float32
    start = torch.randint(-18000, 18000, (4, 9, 256), device=device, dtype=torch.int16)
    start_scales = torch.randn(4, 9, 256 // group_size, device=device)
    gradients, results = torch.randn_like(start, dtype=dtype), []
    gradients[:, 0] = 0
    for kernels in (tuning_torch, triton_kernels):
        state = start.clone(), start_scales.clone(), torch.full_like(gradients, torch.nan)
        kernels.sign_step(*state, gradients, half, 0.2, 0.05)
        results.append(state)
    assert all(share_that_differs(*pair) < 0.005 for pair in zip(*results, strict=True))
    assert torch.equal(results[1][0][:, 0], start[:, 0])
    assert (results[1][0] - start)[:, 1:].abs().unique().tolist() == [26, 410, 819, 1638]  # 0.2 of a code at each width


@pytest.mark.parametrize("activation", [Activation(), Activation(alpha=1.702, beta=1.0, limit=7.0)])
def test_activation_and_its_gradient_agree(triton_kernels, device, activation):
    gate_up, grad_intermediate = torch.randn(2, 3, 2 * 1100, device=device) * 6, torch.randn(2, 3, 1100, device=device)
    expected, found = (
        (kernels.activate(gate_up, activation), kernels.activation_gradient(gate_up, grad_intermediate, activation))
        for kernels in (tuning_torch, triton_kernels)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_fp4_sign_step_agrees_and_leaves_the_scales(triton_kernels, device):
    start = torch.randint(-14000, 14000, (2, 9, 64), device=device, dtype=torch.int16)
    scales, gradients = torch.rand(2, 9, 4, device=device), torch.randn(2, 9, 64, device=device)
    results = [(start.clone(), scales.clone(), torch.empty_like(gradients)) for _ in range(2)]
    for kernels, state in zip((tuning_torch, triton_kernels), results, strict=True):
        kernels.sign_step(*state, gradients, torch.full((2,), 8.0, device=device), 0.25, 0.05, True)
    torch.testing.assert_close(*results)
    assert torch.equal(results[1][1], scales)
    assert (results[1][0] - start).abs().unique().tolist() == [256, 512, 1024]  # a quarter of each spacing


def test_plain_nvfp4_agrees_over_the_whole_range_of_scales(triton_kernels, device):
    weight = (torch.randn(70, 80) * torch.logspace(0, -7, 70)[:, None]).to(device, torch.bfloat16)
    weight[3] = 0
    expected, found = (k.round_to_fp4(weight, nvfp4.SCALING) for k in (tuning_torch, triton_kernels))
    assert expected.scale_bytes.unique().numel() > 80
    assert found.global_scale.item() == pytest.approx(expected.global_scale.item())
    # A GPU's torch divides by a constant less exactly, which moves a tie now and then.
    assert (found.scale_bytes == expected.scale_bytes).float().mean() > 0.99
    assert (found.packed == expected.packed).float().mean() > 0.99
