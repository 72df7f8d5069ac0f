import torch

from m3q.models.layer import Assignment
from m3q.quantize.drift import Drift
from m3q.quantize.expert_tokens import ExpertTokens

TOKENS = 8192


def absorbed(missing, intermediate, routed=TOKENS):
    tokens = torch.arange(routed)
    sample = ExpertTokens.draw(Assignment(tokens, tokens, torch.full((routed, 1), 0.5)), TOKENS, seed=0)
    return Drift(missing, torch.eye(64)).absorb(torch.zeros(64, 16), intermediate[sample.tokens], sample)


def test_predictable_drift_is_cancelled_once():
    intermediate, cause = torch.randn(TOKENS, 16), torch.randn(64, 16)
    missing = 0.5 * intermediate @ cause.T
    before = missing.norm()
    assert (absorbed(missing, intermediate) - cause).norm() < 0.25 * cause.norm()
    assert missing.norm() < 0.25 * before


def test_noise_is_hardly_learned():
    intermediate, noise = torch.randn(TOKENS, 16), torch.randn(TOKENS, 64)
    plain_regression = torch.linalg.lstsq(0.5 * intermediate, noise).solution
    assert absorbed(noise, intermediate).norm() < 0.4 * plain_regression.norm()


def test_nothing_changes_without_drift_or_without_routed_tokens():
    assert not absorbed(torch.zeros(TOKENS, 64), torch.randn(TOKENS, 16)).any()
    assert not absorbed(torch.randn(TOKENS, 64), torch.randn(TOKENS, 16), routed=0).any()
