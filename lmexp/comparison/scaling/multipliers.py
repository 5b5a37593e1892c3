"""The multiplier of a over b: the compute that b needs to reach a's loss, divided by a's."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lmexp.comparison.contest.rules import LEVEL
from lmexp.comparison.scaling.estimate import Cost, Estimate, interval
from lmexp.comparison.statistics import Outcome

PLACES = 3  # the low end of the measured range, its middle and its high end
MARGIN = 1.1  # two entrants are equal if the interval lies within this factor of 1
LARGEST = 1000  # a multiplier is not looked for beyond this
BISECTIONS = 20


@dataclass(frozen=True)
class Multiplier:
    ahead: str
    behind: str
    flops: float  # of the one that is ahead
    multiplier: float
    interval: tuple[float, float]
    outcome: Outcome
    in_seconds: float | None
    interval_in_seconds: tuple[float, float] | None


@dataclass(frozen=True)
class Pair:
    """The first is the one that is ahead at the high end."""

    first: str
    second: str
    multipliers: list[Multiplier]  # empty if their ranges of compute do not overlap
    trend: str | None  # whether the first's lead "grows" or "shrinks" with compute, if either is sure


def compare_entrants(estimates: Mapping[str, Estimate]) -> list[Pair]:
    """As in a contest, the 5% chance of a false winner is divided among all pairs and places."""
    pairs = list(itertools.combinations(estimates, 2))
    return [_compare(estimates, pair, 1 - LEVEL / len(pairs) / PLACES) for pair in pairs]


def _compare(estimates: Mapping[str, Estimate], names: tuple[str, str], confidence: float) -> Pair:
    lows, highs = zip(*(estimates[name].measured_range() for name in names), strict=True)
    low, high = max(lows), min(highs)
    if low >= high:
        return Pair(*names, [], None)
    log_flops = np.linspace(low, high, PLACES)
    frontiers = {name: estimates[name].frontier(log_flops, estimates[name].flops) for name in names}

    multipliers = []
    for place in range(PLACES):
        ahead, behind = sorted(names, key=lambda name: frontiers[name][0, place])
        multipliers.append(_multiplier(estimates, ahead, behind, log_flops[[place]], confidence))

    first, second = multipliers[-1].ahead, multipliers[-1].behind
    leads = _log_multipliers(estimates[first], estimates[second], log_flops)
    least, most = interval(leads[:, -1] - leads[:, 0], 1 - LEVEL)
    trend = None
    if least > 0 or most < 0:
        trend = "grows" if least > 0 else "shrinks"
    return Pair(first, second, multipliers, trend)


def _multiplier(
    estimates: Mapping[str, Estimate], ahead: str, behind: str, log_flops: np.ndarray, confidence: float
) -> Multiplier:
    a, b = estimates[ahead], estimates[behind]
    value, (low, high) = _summary(_log_multipliers(a, b, log_flops), confidence)
    outcome: Outcome
    if low >= 1 / MARGIN and high <= MARGIN:
        outcome = "equal"
    elif low > 1:
        outcome = "better"
    else:
        outcome = "undecided"

    in_seconds, interval_in_seconds = None, None
    if a.seconds and b.seconds:
        log_n, log_d = a.best_split(log_flops, a.flops)
        log_seconds = a.seconds.log_of(log_n[0], log_d[0])
        needed = _log_cost_to_reach(b, b.seconds, a.frontier(log_seconds, a.seconds), log_seconds)
        in_seconds, interval_in_seconds = _summary(needed - log_seconds, confidence)
    flops = float(np.exp(log_flops[0]))
    return Multiplier(ahead, behind, flops, value, (low, high), outcome, in_seconds, interval_in_seconds)


def _log_multipliers(a: Estimate, b: Estimate, log_flops: np.ndarray) -> np.ndarray:
    return _log_cost_to_reach(b, b.flops, a.frontier(log_flops, a.flops), log_flops) - log_flops


def _log_cost_to_reach(estimate: Estimate, cost: Cost, log_loss: np.ndarray, near: np.ndarray) -> np.ndarray:
    """By bisection, since more compute gives a lower loss."""
    middle = np.broadcast_to(near, log_loss.shape)
    step = np.log(LARGEST)
    for _ in range(BISECTIONS):
        step /= 2
        middle = middle + np.where(estimate.frontier(middle, cost) > log_loss, step, -step)
    return middle


def _summary(logs: np.ndarray, confidence: float) -> tuple[float, tuple[float, float]]:
    values = np.exp(logs[:, 0])
    low, high = interval(values, confidence)
    return float(values[0]), (float(low), float(high))
