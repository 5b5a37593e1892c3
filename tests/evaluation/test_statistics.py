"""The intervals against closed forms, and the verdicts on noise whose truth is known."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

from lmexp.comparison.comparison import compare_runs
from lmexp.comparison.statistics import gap
from lmexp.evaluation.intervals import mean_interval, t_critical
from tests.made_up_runs import made_up

TRIALS = 400


@pytest.mark.parametrize("coverage", [0.5, 0.95, 0.9995])
def test_critical_values_enclose_that_share_of_students_density(coverage):
    assert t_critical(coverage, 1) == pytest.approx(math.tan(math.pi * coverage / 2))
    for df in (2, 3, 4, 9, 30, 199):
        t = np.linspace(0, t_critical(coverage, df), 200_001)
        middles = (t[1:] + t[:-1]) / 2
        peak = math.exp(math.lgamma((df + 1) / 2) - math.lgamma(df / 2)) / math.sqrt(df * math.pi)
        density = peak * (1 + middles**2 / df) ** (-(df + 1) / 2)
        assert 2 * density.sum() * t[1] == pytest.approx(coverage, abs=1e-7)


def test_intervals_of_three_seeds_are_those_of_the_closed_form():
    def around(mean, variance, coverage):
        reach = coverage * math.sqrt(2 / (1 - coverage**2)) * math.sqrt(variance / 3)  # 2 degrees of freedom
        return pytest.approx((mean - reach, mean + reach))

    a, b = [1.0, 2.0, 3.0], [2.0, 5.0, 8.0]
    assert mean_interval(a, 0.9) == around(2, 1, 0.9)
    paired = gap(dict(enumerate(a)), dict(enumerate(b)), 0.95)
    assert paired.paired and paired.interval == around(3, 4, 0.95)
    apart = gap(dict(enumerate(a)), dict(enumerate(b, start=10)), 0.95)
    assert not apart.paired and apart.interval == around(3, 1 + 9, 0.95)


def test_one_seed_gives_no_verdict_and_a_tie_no_winner():
    assert not gap({0: 1.0}, {0: 9.0}, 0.95).distinguishable
    assert not gap({0: 1.0, 1: 2.0}, {0: 1.0, 1: 2.0}, 0.95).distinguishable


def test_the_suggested_seeds_give_a_verdict_four_times_in_five():
    needed = gap({0: 0.0, 1: 0.0, 2: 0.0}, {0: -0.4, 1: 0.6, 2: 1.6}, 0.95).seeds_needed  # lead 0.6, std 1
    leads = np.random.default_rng(0).normal(0.6, 1, (2000, needed))
    verdicts = [gap(dict.fromkeys(range(needed), 0.0), dict(enumerate(row)), 0.95) for row in leads]
    assert 0.77 < np.mean([verdict.distinguishable for verdict in verdicts]) < 0.85


def noisy_sweep(random, optimizers, rates, seeds, lead=0.0):
    """Each run has noise of 0.01, and each seed 0.05 that all its runs share. Only `a` may be better."""
    luck = random.normal(0, 0.05, seeds)
    return [
        made_up(
            2 - lead * (name == "a") + luck[seed] + random.normal(0, 0.01),
            {"optimizer": name, "lr": lr, "seed": seed},
        )
        for name, lr, seed in itertools.product(optimizers, range(1, rates + 1), range(seeds))
    ]


@pytest.mark.parametrize(
    ("optimizers", "rates", "seeds"), [("ab", 1, 2), ("ab", 1, 5), ("ab", 4, 3), ("abcde", 1, 3)]
)
def test_equal_groups_are_told_apart_no_more_often_than_the_level(optimizers, rates, seeds):
    """At 80%, where a few hundred trials can show an excess. The winner is picked from all the groups."""
    random, claims = np.random.default_rng(0), np.zeros(2)
    for _ in range(TRIALS):
        found = compare_runs(noisy_sweep(random, optimizers, rates, seeds), by=["optimizer"], confidence=0.8)
        others = found.by.entrants[1:]
        claims += found.lead.distinguishable, any(each.behind.distinguishable for each in others)
    assert claims.max() <= stats.binom.ppf(0.99, TRIALS, 0.2)
    if (optimizers, rates) == ("ab", 1):  # here the test is exact, so too few would be a fault as well
        assert claims.min() >= stats.binom.ppf(0.001, TRIALS, 0.2)


def test_a_setting_tuned_more_often_does_not_win_by_luck():
    random, claims = np.random.default_rng(0), 0
    for _ in range(TRIALS // 2):
        runs = noisy_sweep(random, "ab", 10, 3)
        runs = [run for run in runs if run.values["optimizer"] == "a" or run.config["lr"] == 1]
        claims += compare_runs(runs, by=["optimizer"], confidence=0.8).by.entrants[1].behind.distinguishable
    assert claims <= 0.2 * TRIALS // 2


def test_a_real_difference_is_found_under_larger_seed_noise():
    random, found = np.random.default_rng(0), 0
    for _ in range(100):
        winner, other = compare_runs(noisy_sweep(random, "ab", 2, 5, 0.04), by=["optimizer"]).by.entrants
        found += winner.name == "optimizer=a" and other.behind.distinguishable
    assert found >= 90


def test_seeds_that_change_nothing_give_no_interval():
    assert gap({0: 1.0, 1: 1.0}, {0: 2.0, 1: 2.0}, 0.95).interval is None


def test_pooled_noise_is_the_residual_of_a_two_way_analysis_of_variance():
    table = np.random.default_rng(3).normal(size=(4, 3))
    table[1] = table[0] + 1 + [0, 0.01, 0]  # a pair that agrees by chance
    design = np.hstack([np.repeat(np.eye(4), 3, axis=0), np.tile(np.eye(3), (4, 1))])
    residual = table.ravel() - design @ np.linalg.lstsq(design, table.ravel())[0]
    reach = 2.446912 * np.sqrt(2 * (residual @ residual / 6) / 3)  # t at 6 degrees of freedom
    first, second, *others = (dict(enumerate(row)) for row in table)
    lead = gap(first, second, 0.95, others)
    assert lead.interval == pytest.approx((lead.mean - reach, lead.mean + reach))
