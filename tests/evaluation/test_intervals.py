import numpy as np
import pytest
from scipy import stats

from lmexp.evaluation.intervals import paired_difference, score_interval


@pytest.mark.parametrize(("right", "count"), [(0, 5), (3, 10), (200, 200), (1450, 2376)])
def test_a_share_has_wilsons_interval(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert score_interval([1.0] * right + [0.0] * (count - right)) == pytest.approx(tuple(expected), abs=1e-9)


def test_other_scores_have_students():
    ours, theirs = np.random.default_rng(0).random((2, 30)).tolist()
    assert score_interval(ours) == pytest.approx(tuple(stats.ttest_1samp(ours, 0).confidence_interval()))
    expected = stats.ttest_rel(ours, theirs).confidence_interval()
    assert paired_difference(ours, theirs)["interval"] == pytest.approx(list(expected))
    assert paired_difference([0.5], [0.2])["interval"] is None


@pytest.mark.parametrize(("count", "won", "lost"), [(20, 0.1, 0.02), (200, 0.05, 0.05), (1000, 0.04, 0.08)])
def test_the_interval_of_a_difference_in_accuracy_holds_the_truth_19_times_in_20(count, won, lost):
    draws = np.random.default_rng(0).choice([1, -1, 0], (1000, count), p=[won, lost, 1 - won - lost])
    intervals = [
        paired_difference((row >= 0).tolist(), (row <= 0).tolist())["interval"] for row in draws * 1.0
    ]
    assert (
        0.935
        <= np.mean([low <= won - lost <= high for low, high in intervals])
        <= (0.97 if count > 20 else 1)
    )
