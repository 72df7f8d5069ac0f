import pytest
import torch

from m3q.configs.recipe import PRESETS, Effort
from m3q.formats.table import INT, format_named
from m3q.kernels import tuning_torch
from m3q.models.activation import Activation
from m3q.models.layer import Assignment, Expert
from m3q.models.stream import compute_dtype
from m3q.quantize.device import kernels_for
from m3q.quantize.expert_tokens import ExpertTokens
from m3q.quantize.experts import ExpertJob, ExpertTuner
from m3q.quantize.ldlq import Rounding
from m3q.quantize.sign_sgd import SignSGD
from m3q.quantize.tolerance import LARGEST_ERROR

CLAMPED = Activation(alpha=1.702, beta=1.0, limit=7.0)
THREE_BITS = INT.scheme(3, 32)


class Problem:
    """One expert whose pre-activations pass M3's clamp, with inputs that favour some directions."""

    def __init__(self, hidden, width, device, gain=5.0):
        dtype, mixing = compute_dtype(device), torch.randn(hidden, hidden) * torch.logspace(0, -1.5, hidden)[:, None]
        self.inputs, self.unseen = (torch.randn(2, 4096, hidden) @ (mixing / mixing.norm(dim=0))).to(device, dtype)
        gate_up, down = torch.randn(2 * width, hidden) * gain / hidden**0.5, torch.randn(hidden, width) / width**0.5
        self.source = Expert(gate_up.to(device, dtype), down.to(device, dtype))
        self.metric = torch.eye(hidden, device=device)

    def tune(self, tuning, kernels, activation=CLAMPED, routed=4096, scheme=THREE_BITS):
        tokens = torch.arange(routed, device=self.inputs.device)
        sample = ExpertTokens.draw(
            Assignment(tokens, tokens, torch.ones(routed, 1, device=tokens.device)), 4096, seed=0
        )
        tuner = ExpertTuner(self.inputs, activation, self.metric, tuning, kernels)
        return tuner.tune([ExpertJob(self.source, sample, scheme, scheme)])[0]

    def output(self, gate_up, down, activation=CLAMPED):
        return activation(self.unseen.float() @ gate_up.float().T) @ down.float().T

    def error(self, gate_up, down, activation=CLAMPED):
        wanted = self.output(*self.source, activation)
        miss = self.output(gate_up.decode(), down.decode(), activation) - wanted
        return (miss.square().sum() / wanted.square().sum()).item()

    def plain(self, scheme=THREE_BITS):
        return [scheme.format.round_to_nearest(weight, scheme, tuning_torch) for weight in self.source]


@pytest.mark.parametrize("routed", [4096, 3, 0])
def test_tuning_beats_plain_rounding_on_unseen_tokens_however_few_reach_the_expert(device, tuning, routed):
    problem = Problem(128, 64, device)
    tuned = problem.tune(tuning, tuning_torch, routed=routed)
    error = problem.error(tuned.gate_up, tuned.down)
    assert error < 0.7 * problem.error(*problem.plain())
    assert tuned.error == pytest.approx(error, rel=0.2)


@pytest.mark.parametrize("scheme", [format_named("nvfp4").scheme(), format_named("mxfp4").scheme()], ids=str)
def test_the_same_tuner_beats_plain_rounding_in_fp4(device, tuning, scheme):
    problem = Problem(128, 64, device)
    tuned = problem.tune(tuning, kernels_for(device), scheme=scheme)
    error = problem.error(tuned.gate_up, tuned.down)
    assert error < 0.6 * problem.error(*problem.plain(scheme))
    assert tuned.error == pytest.approx(error, rel=0.2)


def test_descent_that_does_harm_is_thrown_away(device, tuning, monkeypatch):
    problem = Problem(128, 64, device)
    monkeypatch.setattr("m3q.quantize.sign_sgd._ROUNDING_TRAVEL", 1.0)
    tuned = problem.tune(tuning, tuning_torch)
    assert problem.error(tuned.gate_up, tuned.down) < 0.7 * problem.error(*problem.plain())


def test_activations_beyond_f16_stay_finite(device, tuning):
    problem = Problem(128, 64, device, gain=1000.0)
    assert Activation()(problem.inputs @ problem.source.gate_up.T).max() > 65504
    tuned = problem.tune(tuning, tuning_torch, Activation())
    assert problem.error(tuned.gate_up, tuned.down, Activation()) < problem.error(*problem.plain(), Activation())


def test_an_expert_of_zeros_stays_zero(device, tuning):
    problem = Problem(64, 32, device, gain=0.0)
    tuned = problem.tune(tuning, tuning_torch)
    assert not tuned.gate_up.decode().any()
    assert tuned.down.decode().isfinite().all()


def descent_from_plain_rounding(problem, activation, steps, kernels):
    starts = [
        Rounding(
            (weight / plain.scales.float().repeat_interleave(32, 1))[None],
            plain.scales.float()[None],
            INT.quantizer([THREE_BITS], [weight], tuning_torch),
        )
        for weight, plain in zip(problem.source, problem.plain(), strict=True)
    ]
    return SignSGD(*starts, activation, problem.metric.to(problem.inputs.dtype), steps, kernels)


@pytest.mark.parametrize(("activation", "agrees"), [(CLAMPED, True), (Activation(), False)])
def test_gradients_equal_autograd_on_the_clamped_formula_and_not_on_silu(activation, agrees):
    problem = Problem(64, 32, torch.device("cpu"))
    gate_up, down = (weight.decode().requires_grad_() for weight in problem.plain())
    gate, up = (problem.unseen @ gate_up.T).chunk(2, dim=-1)
    gate, up, targets = gate.clamp(max=7), up.clamp(-7, 7), problem.output(*problem.source)
    ((gate * torch.sigmoid(1.702 * gate) * (up + 1) @ down.T - targets).square().sum() / 2).backward()

    descent = descent_from_plain_rounding(problem, activation, 1, tuning_torch)
    for found, weight in zip(descent.gradients(problem.unseen[None], targets[None]), (gate_up, down), strict=True):
        assert ((found[0] - weight.grad).norm() < 1e-3 * weight.grad.norm()) == agrees


# Triton's interpreter would take an hour over this; test_kernels.py covers it there.
@pytest.mark.parametrize("path", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
def test_descent_alone_lowers_the_error(request, device, path):
    problem = Problem(64, 32, device)
    targets = problem.output(*problem.source).to(problem.inputs.dtype)
    kernels = tuning_torch if path == "torch" else request.getfixturevalue("triton_kernels")
    descent = descent_from_plain_rounding(problem, CLAMPED, 48, kernels)
    for _ in range(48):
        descent.step(problem.unseen[None], targets[None])
    error = problem.error(*(rounding.result(0) for rounding in descent.roundings()))
    assert error < 0.93 * problem.error(*problem.plain())


@pytest.mark.gpu
def test_triton_path_reaches_the_loss_of_the_torch_path_at_real_size(triton_kernels, device):
    problem = Problem(6144, 3072, device)
    results = [problem.tune(PRESETS[Effort.STANDARD].tuning, kernels) for kernels in (tuning_torch, triton_kernels)]
    by_torch, by_triton = (problem.error(tuned.gate_up, tuned.down) for tuned in results)
    plain = problem.error(*problem.plain())
    print(f"relative error: plain rounding {plain:.5f}, torch path {by_torch:.5f}, Triton path {by_triton:.5f}")
    assert by_triton == pytest.approx(by_torch, rel=0.01)
    assert by_triton < 0.8 * plain


def test_expert_that_no_damping_brings_back_is_rounded_plainly(device, tuning, monkeypatch):
    monkeypatch.setitem(LARGEST_ERROR, 3, 1e-3)
    problem = Problem(128, 64, device)
    tuned, plain = problem.tune(tuning, tuning_torch), problem.plain()
    assert torch.equal(tuned.gate_up.codes, plain[0].codes) and torch.equal(tuned.down.codes, plain[1].codes)
    assert tuned.error == pytest.approx(problem.error(*plain), rel=0.2)
