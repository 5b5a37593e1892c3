"""The contest's procedure on simulated entrants, whose truth is known."""

import math

import numpy as np
import pytest
from scipy import stats

from lmexp import Metric
from lmexp.comparison.contest.outcome import Stage, trends
from lmexp.comparison.contest.procedure import standing_of
from lmexp.comparison.contest.rules import Rules, Score

CONTESTS = 2000
NOISE = 0.02  # of a run; the difference of two deviates by √2 times this
START = (("lr", 1e-3), ("warmup_ratio", 0.05))


def hold(names, score, start=START, margin=0.01):
    rules, scores = Rules(dict.fromkeys(names, start), 0, 9, margin), {}
    while (standing := standing_of(rules, scores)).needed:
        scores |= {trial: score(trial, **dict(trial.values)) for trial in standing.needed}
    return standing, scores


def simulate(random, leads, noises=None, **options):
    """Each entrant has a steep bowl around an lr of its own, and each seed has luck that all share."""
    best = {name: 1e-3 * 2.0 ** random.integers(-2, 3) for name in leads}
    luck = random.normal(0, 0.05, 10)

    def score(trial, lr, **_):
        bowl = 0.5 * math.log2(lr / best[trial.entrant]) ** 2
        noise = random.normal(0, (noises or {}).get(trial.entrant, NOISE))
        return Score(3 - leads[trial.entrant] + bowl + luck[trial.seed] + noise)

    return hold(leads, score, **options)[0]


def winners(standing):
    return {verdict.ahead for verdict in standing.verdicts.values() if verdict.outcome == "better"}


@pytest.mark.parametrize(
    ("names", "noises", "count"),
    [("ab", None, CONTESTS), ("abcd", None, 500), ("abc", {"a": 4 * NOISE}, 500)],
)
def test_equal_entrants_yield_a_winner_at_most_one_time_in_twenty(names, noises, count):
    random = np.random.default_rng(0)
    false = sum(bool(winners(simulate(random, dict.fromkeys(names, 0), noises))) for _ in range(count))
    assert false <= stats.binom.ppf(0.975, count, 0.05)
    assert names != "ab" or false >= 0.03 * count  # or the rule would waste seeds


def test_a_lead_of_two_deviations_is_found():
    random, leads = np.random.default_rng(1), {"a": 0, "b": 2 * math.sqrt(2) * NOISE}
    assert sum(winners(simulate(random, leads)) == {"b"} for _ in range(500)) >= 0.9 * 500


def test_tuning_brackets_every_key_and_judges_on_fresh_seeds_only():
    def score(trial, lr, warmup_ratio):
        best = 1e-3 * {"a": 16, "b": 1 / 8}[trial.entrant] * (2 if warmup_ratio == 0.2 else 1)
        if lr > 2 * best:
            return Score(None, diverged=True)
        luck = trial.seed * (trial.entrant == "a") / 1000 - 9 * (trial.seed == 0 and trial.entrant == "a")
        return Score(0.1 * math.log2(lr / best) ** 2 + 5 * abs(warmup_ratio - 0.2) + luck)

    standing, scores = hold("ab", score)
    assert dict(standing.tunings["a"].values) == {"lr": 0.032, "warmup_ratio": 0.2}
    assert dict(standing.tunings["b"].values) == {"lr": 0.00025, "warmup_ratio": 0.2}
    assert not any(tuning.edges for tuning in standing.tunings.values())
    [verdict] = standing.verdicts.values()
    assert (verdict.outcome, verdict.ahead) == ("equal", "b") and verdict.lead == pytest.approx(0.002)
    assert {trial.seed for trial in scores} == {0, 1, 2, 3}


@pytest.mark.parametrize(("failure", "edges"), [(Score(None, True), {}), (Score(None), {"lr": "higher"})])
def test_a_divergence_closes_the_bracket_and_a_crash_does_not(failure, edges):
    standing, _ = hold("ab", lambda trial, lr: failure if lr > 0.005 else Score(-lr), START[:1])
    assert (standing.tunings["a"].values, standing.tunings["a"].edges) == ((("lr", 0.004),), edges)


def test_an_entrant_whose_place_is_settled_stops_running():
    standing = simulate(np.random.default_rng(0), {"a": 0, "b": 0, "c": -5})
    assert {name: len(costs) for name, costs in standing.costs.items()} == {"a": 9, "b": 9, "c": 3}


def test_an_entrant_that_always_crashes_leaves_the_others_their_verdict():
    def score(trial):
        return Score(None if trial.entrant == "c" else (trial.entrant == "b") + 1e-3 * trial.seed**2)

    verdicts = hold("abc", score, ())[0].verdicts.values()
    assert [verdict.outcome for verdict in verdicts] == ["better", "undecided", "undecided"]


@pytest.mark.parametrize(("later", "outcome"), [(2.0, "grows"), (-0.5, "shrinks"), (1.0, "unclear")])
def test_trends(later, outcome):
    random = np.random.default_rng(0)
    stages = [Stage("size", simulate(random, {"a": 0, "b": lead}), None, {}) for lead in (1.0, later)]
    [trend] = trends(stages)
    assert (trend.ahead, trend.outcome) == ("b", outcome) and trend.leads == pytest.approx(
        [1, later], abs=0.1
    )


def test_a_sure_lead_within_the_margin_names_no_winner():
    standing = simulate(np.random.default_rng(0), {"a": 0, "b": 0.003}, {"a": 1e-5, "b": 1e-5})
    [verdict] = standing.verdicts.values()
    assert verdict.outcome == "equal" and verdict.interval[0] > 0


@pytest.mark.parametrize("seeds", [{1, 2, 3}, {2}, {5}])
def test_an_entrant_that_diverges_on_a_fresh_seed_loses_and_has_no_mean(seeds):
    def score(trial):
        if trial.entrant == "a" and trial.seed in seeds:
            return Score(None, diverged=True)
        noise = np.random.default_rng([ord(trial.entrant), trial.seed]).normal(0, NOISE)
        return Score(noise + 5 * (trial.entrant == "c"))

    standing, _ = hold("abc", score, ())
    stage = Stage("", standing, Metric("loss", higher_is_better=False), {})
    assert stage.ranked == ["b", "c", "a"] and not stage.scores("a") and stage.scores("b")
    outcomes = [(each.ahead, each.behind, each.outcome, each.lead is None) for each in stage.verdicts]
    assert outcomes == [("b", "c", "better", False), ("b", "a", "better", True), ("c", "a", "better", True)]


@pytest.mark.parametrize(("seeds", "tuned"), [({0}, (("lr", 1e-3),)), ({2}, ()), ({1, 2, 3}, ())])
def test_an_entrant_that_crashed_is_neither_first_nor_better(seeds, tuned):
    def score(trial, **_):
        is_first = trial.entrant == "a"
        return Score(None if is_first and trial.seed in seeds else 1e-3 * trial.seed**2 - is_first)

    stage = Stage("", hold("ab", score, tuned)[0], None, {})
    assert stage.ranked == ["b", "a"] and not winners(stage.standing) and list(stage.open_points())
