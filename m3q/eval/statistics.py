"""95% intervals for a score, and for the difference between two models on the same samples."""

import math
import warnings
from typing import Any

import numpy as np

from m3q.eval.tasks.graded import Metric

_Z = 1.959964
_RESAMPLED_ITEMS = 500_000  # in all, since an aggregate such as BLEU is slow
_FEWEST_RESAMPLES, _MOST_RESAMPLES = 100, 1000

Interval = tuple[float, float]


def share_interval(right: float, count: int) -> Interval:
    """Wilson's."""
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def flip_interval(gained: int, lost: int, count: int) -> Interval:
    """Bonett and Price's, for paired shares. Unlike the plain one, it is not empty when nothing flipped."""
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    half = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return max(up - down - half, -1.0), min(up - down + half, 1.0)


def resampled_interval(metric: Metric, less: Metric | None = None) -> Interval | None:
    """The bootstrap's, for a score or for its excess over another. None where there is none to be had."""
    count = len(metric.items)
    if count < 2:
        return None

    def value(picks: Any) -> float:
        first, *rest = (each.aggregate([each.items[pick] for pick in picks]) for each in (metric, less) if each)
        return first - sum(rest)

    rounds = min(max(_RESAMPLED_ITEMS // count, _FEWEST_RESAMPLES), _MOST_RESAMPLES)
    chance = np.random.default_rng(0)
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd resamples, hundreds of times over
            shift = metric.score - (less.score if less else 0) - value(range(count))
            values = [value(chance.integers(count, size=count).tolist()) + shift for _ in range(rounds)]
    except Exception:  # a task's aggregate is a program, and may insist on each sample once, or on both classes
        return None
    low, high = np.quantile(values, [0.025, 0.975]).tolist()
    return (low, high) if math.isfinite(high - low) else None
