"""Student's t intervals for a mean over seeds, and for the gap between two such means."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

POWER = 0.8  # the chance of a verdict that the suggested number of seeds gives
MOST_SEEDS = 100


@cache
def t_critical(coverage: float, df: int) -> float:
    """The t for which P(|T| < t) = coverage. With t = √df·tan θ, that chance is a finite series in cos θ."""

    def within(angle: float) -> float:
        odd, cosine = df % 2, math.cos(angle)
        series, term = 0.0, cosine if odd else 1.0
        for power in range(odd, df - 1, 2):
            series += term
            term *= cosine**2 * (power + 1) / (power + 2)
        return (angle + math.sin(angle) * series) * 2 / math.pi if odd else math.sin(angle) * series

    low, high = 0.0, math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if within(middle) < coverage else (low, middle)
    return math.sqrt(df) * math.tan(low)


def spread(values: Collection[float]) -> float | None:
    """The sample standard deviation."""
    return float(np.std(list(values), ddof=1)) if len(values) > 1 else None


def mean_interval(values: Collection[float], confidence: float) -> tuple[float, float] | None:
    if (std := spread(values)) is None:
        return None
    mean, margin = (
        float(np.mean(list(values))),
        t_critical(confidence, len(values) - 1) * std / len(values) ** 0.5,
    )
    return mean - margin, mean + margin


@dataclass(frozen=True)
class Gap:
    """How far one setting is ahead of another. Positive is better, whichever way the metric runs."""

    mean: float
    interval: tuple[float, float] | None  # None with a single seed, or if the seed changes nothing
    seeds: int
    paired: bool
    seeds_needed: int | None  # for a verdict, if the gap and the noise stay as they are

    @property
    def distinguishable(self) -> bool:
        return self.interval is not None and self.interval[0] > 0


def gap(ahead: Mapping[int, float], behind: Mapping[int, float], confidence: float) -> Gap:
    """Of two {seed: cost}. A seed fixes the data's order in both, so pairs cancel the noise they share."""
    shared, seeds = ahead.keys() & behind.keys(), min(len(ahead), len(behind))
    paired = len(shared) >= max(seeds / 2, min(seeds, 2))
    if paired:
        samples, seeds = [[behind[seed] - ahead[seed] for seed in shared]], len(shared)
    else:
        samples = [list(behind.values()), [-cost for cost in ahead.values()]]
    mean = float(sum(np.mean(sample) for sample in samples))
    if seeds < 2 or len(set(ahead.values())) == len(set(behind.values())) == 1:
        return Gap(mean, None, seeds, paired, None)
    variances = [float(np.var(sample, ddof=1)) for sample in samples]
    error = math.sqrt(sum(v / len(sample) for v, sample in zip(variances, samples, strict=True)))
    # The smaller group's degrees of freedom: Welch's estimate claims too much from two or three seeds.
    margin = t_critical(confidence, seeds - 1) * error
    needed = None if mean > margin else _seeds_needed(mean, math.sqrt(sum(variances)), seeds, confidence)
    return Gap(mean, (mean - margin, mean + margin), seeds, paired, needed)


def _seeds_needed(mean: float, std: float, seeds: int, confidence: float) -> int | None:
    for count in range(seeds + 1, MOST_SEEDS + 1) if mean > 0 else ():
        reach = t_critical(confidence, count - 1) + t_critical(2 * POWER - 1, count - 1)
        if reach * std <= mean * math.sqrt(count):
            return count
    return None
