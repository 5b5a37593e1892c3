"""Scaling laws, their intervals and the ladder's tuning, on losses whose truth is known."""

import math

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from lmexp.comparison.contest.rules import Score, Trial
from lmexp.comparison.scaling import findings
from lmexp.comparison.scaling.climb import Climb
from lmexp.comparison.scaling.estimate import Estimate, Unsupported
from lmexp.comparison.scaling.outcome import Outcome
from lmexp.comparison.scaling.points import Evidence
from tests.made_up_laws import NOISE, exact, ladder, size, truth


@pytest.mark.parametrize("beta", [0.3, 0.45])
def test_the_fit_finds_the_law_and_unties_the_exponents_only_if_they_differ(beta):
    estimate = Estimate(exact(depths=(1, 2, 3, 4, 6), beta=beta))
    expected = {"E": 1.5, "A": 60, "B": 110 * 1e6 ** (beta - 0.3), "alpha": 0.3, "beta": beta}
    assert estimate.law.constants() == pytest.approx(expected, rel=1e-3)
    assert beta == 0.3 or not estimate.law.is_tied


def test_the_best_split_is_that_of_a_numerical_search():
    outcome = Outcome.of(Evidence({"a": exact(shares=(0.25, 1, 4))}))
    best = outcome.predict("a", 2e6, 1e7).best_split
    searched = minimize_scalar(lambda x: truth(math.exp(x), 2e13 / math.exp(x)), bounds=(10, 20))
    assert best["parameters"] == pytest.approx(math.exp(searched.x), rel=1e-2)
    assert best["loss"] == pytest.approx(searched.fun, rel=1e-4)


def test_a_gain_is_priced_in_flops_and_in_seconds():
    outcome = Outcome.of(Evidence({"plain": exact(), "idea": exact(gain=1.6, speed=0.5)}))
    rows = outcome.result()["multipliers"]
    assert [row["flops"] for row in rows] == sorted(row["flops"] for row in rows) and len(rows) == 3
    for row in rows:
        assert (row["ahead"], row["behind"], row["outcome"]) == ("idea", "plain", "better")
        assert (row["multiplier"], row["in_seconds"]) == pytest.approx((1.6, 0.8), rel=1e-2)
    assert "idea reaches plain's loss with 1.60 times less compute" in findings.sentences(outcome)[0]


@pytest.mark.parametrize(
    ("exponent", "words"), [(-0.1, "lead shrinks"), (0.1, "lead grows"), (-0.4, "changes hands")]
)
def test_it_says_how_the_lead_changes(exponent, words):
    def loss(n, d):
        return truth(n, d, gain=1.5 * (n * d / 1e11) ** exponent)

    random = np.random.default_rng(0)
    points = {
        "plain": ladder(random, (1, 2, 3, 4), 1e-3),
        "idea": ladder(random, (1, 2, 3, 4), 1e-3, loss=loss),
    }
    assert words in findings.sentences(Outcome.of(Evidence(points)))[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"depths": (1, 2)}, "2 size"),
        ({"shares": (0.5, 1)}, "6 different"),
        ({"depths": range(1, 9), "shares": (1,)}, "told apart"),
        ({"loss": lambda n, d: 3.0}, "does not fall"),
        ({"loss": lambda n, d: truth(n, d) * (0.7 if n > 4e5 else 1)}, "misses"),
    ],
)
def test_a_fit_that_the_points_cannot_support_is_refused(options, words):
    with pytest.raises(Unsupported, match=words):
        Estimate(ladder(np.random.default_rng(0), **options))


def test_a_far_extrapolation_is_named():
    outcome = Outcome.of(Evidence({"a": exact()}))
    outcome.predict("a", size(4), 5 * size(4))
    assert not any("far extrapolation" in warning for warning in outcome.warnings)
    outcome.predict("a", size(12), 5 * size(12))
    assert "far extrapolation" in outcome.warnings[-1]


def simulate(trials, depths, bend):
    """The shares of predictions and multipliers that held, of false winners, and of gains that were found."""
    random, rows = np.random.default_rng(0), []
    for _ in range(trials):
        plain, twin, idea = (ladder(random, depths, gain=gain, bend=bend) for gain in (1, 1, 1.5))
        equal = Outcome.of(Evidence({"a": plain, "b": twin})).pairs[0].multipliers
        outcome = Outcome.of(Evidence({"plain": plain, "idea": idea}))
        leads = outcome.pairs[0].multipliers
        n = size(depths[-1] + 2)
        low, high = outcome.predict("plain", n, 5 * n).interval
        rows.append([
            low <= truth(n, 5 * n, bend=bend) * math.exp(1.12 * NOISE * random.normal()) <= high,
            all(each.interval[0] <= 1.5 ** (1 if each.ahead == "idea" else -1) <= each.interval[1] for each in leads),
            any(each.outcome == "better" for each in equal),
            any(each.outcome == "better" and each.ahead == "idea" for each in leads),
        ])  # fmt: skip
    return np.mean(rows, axis=0)


@pytest.mark.slow
@pytest.mark.parametrize(("depths", "bend"), [((1, 2, 3), 0), ((1, 2, 3), 0.002), ((1, 2, 3, 4), -0.002)])
def test_the_intervals_hold_and_the_winners_are_real(depths, bend):
    predicted, priced, false_winners, found = simulate(100, depths, bend)
    assert predicted >= 0.9 and priced >= 0.9 and false_winners <= 0.05 and found >= 0.8


def climbed(cost, depths=(1, 2, 3, 4)):
    defaults = {depth: (("lr", 0.024 / depth), ("weight_decay", 0.1)) for depth in depths}
    scores = {depth: {} for depth in depths}
    while (climb := Climb(defaults, 0, scores).run()).needed:
        for depth, values in climb.needed:
            found = cost(depth, **dict(values))
            scores[depth][Trial("", values, 0)] = Score(found, diverged=found is None)
    return climb, scores


def bowl(depth, lr, weight_decay):
    return math.log(lr / (0.07 * depth**-1.5)) ** 2 + math.log(weight_decay / 0.4) ** 2


def test_the_trend_of_the_best_rate_is_carried_upward():
    climb, scores = climbed(bowl)
    assert dict(climb.values_at(8)) == pytest.approx({"lr": 0.07 * 8**-1.5, "weight_decay": 0.4}, rel=0.01)
    assert [len(scores[3]), len(scores[4])] == [3, 1]


def test_the_largest_rung_is_tuned_only_if_it_diverges():
    climb, _ = climbed(
        lambda depth, lr, **others: None if depth == 4 and lr > 0.005 else bowl(depth, lr, **others)
    )
    assert 0.0025 < dict(climb.chosen[4])["lr"] <= 0.005
    assert climbed(lambda depth, **values: None if depth > 2 else bowl(depth, **values))[0].stuck_at == 3
