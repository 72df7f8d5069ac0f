import torch

from m3q.models.layer import Assignment
from m3q.tuning.drift import Drift
from m3q.tuning.samples import Sample

TOKENS = 8192


def absorbed(missing, middle, routed=TOKENS):
    tokens = torch.arange(routed)
    sample = Sample.draw(Assignment(tokens, tokens, torch.full((routed, 1), 0.5)), TOKENS, seed=0)
    return Drift(missing, torch.eye(64)).absorb(torch.zeros(64, 16), middle[sample.tokens], sample)


def test_predictable_drift_is_cancelled_once():
    middle, cause = torch.randn(TOKENS, 16), torch.randn(64, 16)
    missing = 0.5 * middle @ cause.T
    before = missing.norm()
    assert (absorbed(missing, middle) - cause).norm() < 0.25 * cause.norm()
    assert missing.norm() < 0.25 * before


def test_noise_is_hardly_learned():
    middle, noise = torch.randn(TOKENS, 16), torch.randn(TOKENS, 64)
    plain_regression = torch.linalg.lstsq(0.5 * middle, noise).solution
    assert absorbed(noise, middle).norm() < 0.4 * plain_regression.norm()


def test_nothing_changes_without_drift_or_without_routed_tokens():
    assert not absorbed(torch.zeros(TOKENS, 64), torch.randn(TOKENS, 16)).any()
    assert not absorbed(torch.randn(TOKENS, 64), torch.randn(TOKENS, 16), routed=0).any()
