"""Student's t intervals for a mean over seeds, and for the gap between two such means."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lmexp.evaluation.intervals import Interval, t_critical

POWER = 0.8  # the chance of a verdict that the suggested number of seeds gives
MOST_SEEDS = 100
MARGIN = 0.01
# A setting whose seeds spread this many times as far as a pair's says nothing of that pair's noise.
UNRULY = 5

Costs = Mapping[int, float]  # by seed; lower is better
Outcome = Literal["better", "equal", "undecided"]


@dataclass(frozen=True)
class Gap:
    """How far one setting is ahead of another. Positive is better, whichever way the metric runs."""

    mean: float
    interval: Interval | None  # None with a single seed, or if the seed changes nothing
    seeds: int
    paired: bool
    seeds_needed: int | None  # for a verdict, if the gap and the noise stay as they are

    @property
    def distinguishable(self) -> bool:
        return self.interval is not None and self.interval[0] > 0

    def outcome(self, margin: float) -> Outcome:
        if self.distinguishable:
            return "better"
        return "equal" if self.is_within(margin) else "undecided"

    def is_within(self, margin: float) -> bool:
        return self.interval is not None and max(map(abs, self.interval)) <= margin


def gap(ahead: Costs, behind: Costs, confidence: float, others: Sequence[Costs] = ()) -> Gap:
    """A seed fixes the data's order in both, so pairs cancel the noise they share. `others` help to measure it."""
    shared = sorted(ahead.keys() & behind.keys())
    seeds = min(len(ahead), len(behind))
    paired = len(shared) >= max(seeds / 2, min(seeds, 2))
    if paired:
        samples = [[behind[seed] - ahead[seed] for seed in shared]]
        seeds = len(shared)
    else:
        samples = [list(behind.values()), [-cost for cost in ahead.values()]]
    mean = float(sum(np.mean(sample) for sample in samples))
    if seeds < 2 or len(set(ahead.values())) == len(set(behind.values())) == 1:
        return Gap(mean, None, seeds, paired, None)

    # Unpaired, the smaller group's degrees of freedom: Welch's estimate claims too much from two or three seeds.
    variances, df = [float(np.var(sample, ddof=1)) for sample in samples], seeds - 1
    if paired and others:
        residual, df = _pooled_noise(ahead, behind, others, shared)
        # A difference of two runs has twice the variance of one.
        variances = [max(variances[0], 2 * residual)]
    error = math.sqrt(sum(v / len(sample) for v, sample in zip(variances, samples, strict=True)))
    reach = t_critical(confidence, df) * error
    needed = None if mean > reach else _seeds_needed(mean, math.sqrt(sum(variances)), seeds, confidence)
    return Gap(mean, (mean - reach, mean + reach), seeds, paired, needed)


def _pooled_noise(
    first: Costs, second: Costs, others: Sequence[Costs], seeds: list[int]
) -> tuple[float, int]:
    """The residual variance of the table of settings × seeds, and its degrees of freedom."""
    rows = [each for each in (first, second, *others) if all(seed in each for seed in seeds)]
    table = np.array([[costs[seed] for seed in seeds] for costs in rows])
    spreads = table.std(1)
    table = table[spreads <= UNRULY * spreads[:2].max()]
    residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    df = (len(table) - 1) * (len(seeds) - 1)
    return float(np.square(residuals).sum() / df), df


def _seeds_needed(mean: float, std: float, seeds: int, confidence: float) -> int | None:
    for count in range(seeds + 1, MOST_SEEDS + 1) if mean > 0 else ():
        reach = t_critical(confidence, count - 1) + t_critical(2 * POWER - 1, count - 1)
        if reach * std <= mean * math.sqrt(count):
            return count
    return None
