import numpy as np
import pytest
from scipy import stats

from m3q.eval.comparison import flip_interval, resampled_interval, share_interval
from m3q.eval.tasks.graded import Metric


@pytest.mark.parametrize(("right", "count"), [(0, 5), (7, 20), (200, 200)])
def test_share_interval_is_scipys_wilson(right, count):
    assert share_interval(right, count) == pytest.approx(
        stats.binomtest(right, count).proportion_ci(method="wilson"), abs=1e-6
    )


@pytest.mark.parametrize(
    ("count", "gains", "losses"), [(10, 0.02, 0.1), (50, 0.0, 0.03), (200, 0.08, 0.12), (1319, 0.01, 0.02)]
)
def test_flip_interval_covers_the_truth_nineteen_times_in_twenty(count, gains, losses):
    draws = np.random.default_rng(0).multinomial(count, [gains, losses, 1 - gains - losses], size=4000)
    intervals = np.array([flip_interval(gained, lost, count) for gained, lost, _ in draws])
    covered = ((intervals[:, 0] <= gains - losses) & (gains - losses <= intervals[:, 1])).mean()
    assert 0.94 < covered < (0.965 if count > 100 else 1.01)


def test_resampled_interval_is_paired():
    chance = np.random.default_rng(0)
    theirs = chance.normal(0, 10, 300)
    ours = theirs + chance.normal(-0.2, 1, 300)
    found = resampled_interval(*(Metric(items.mean(), items.tolist()) for items in (ours, theirs)))
    assert found == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval(), abs=0.02)


def test_aggregate_that_cannot_be_resampled_has_no_interval():
    def each_once(items):
        assert len({*items}) == len(items)
        return 0.5

    assert resampled_interval(Metric(0.5, [1, 2, 3], each_once)) is None
