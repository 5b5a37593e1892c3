"""Confidence intervals for a mean, and for the difference of two models on the same questions."""

import math
from collections.abc import Collection, Sequence
from functools import cache
from statistics import NormalDist, fmean
from typing import Any

import numpy as np

CONFIDENCE = 0.95
Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
Interval = tuple[float, float]


@cache
def t_critical(coverage: float, df: int) -> float:
    """The t for which P(|T| < t) = coverage."""
    from scipy.special import stdtrit  # here, since every job imports this module and few need it

    return float(stdtrit(df, (1 + coverage) / 2))


def spread(values: Collection[float]) -> float | None:
    """The sample standard deviation."""
    return float(np.std(list(values), ddof=1)) if len(values) > 1 else None


def mean_interval(values: Collection[float], confidence: float) -> Interval | None:
    if (std := spread(values)) is None:
        return None
    mean = float(np.mean(list(values)))
    reach = t_critical(confidence, len(values) - 1) * std / math.sqrt(len(values))
    return mean - reach, mean + reach


def standard_error(values: Sequence[float]) -> float | None:
    std = spread(values)
    return None if std is None else std / math.sqrt(len(values))


def score_interval(values: Sequence[float]) -> Interval | None:
    """Of the mean. Wilson's for scores of 0 and 1, where Student's would claim certainty if all are alike."""
    if not _is_binary(values):
        return mean_interval(values, CONFIDENCE)
    return wilson_interval(fmean(values), len(values))


def wilson_interval(share: float, count: float) -> Interval:
    middle = share + Z**2 / (2 * count)
    reach = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    scale = 1 + Z**2 / count
    return max((middle - reach) / scale, 0.0), min((middle + reach) / scale, 1.0)


def paired_difference(values: Sequence[float], baseline: Sequence[float]) -> dict[str, Any]:
    """The mean of values − baseline, and its interval. What both models find easy or hard cancels."""
    differences = [ours - theirs for ours, theirs in zip(values, baseline, strict=True)]
    is_binary = _is_binary([*values, *baseline])
    interval = _agresti_min(differences) if is_binary else mean_interval(differences, CONFIDENCE)
    return {"mean": fmean(differences), "interval": list(interval) if interval else None}


def _agresti_min(differences: list[float]) -> Interval:
    """Wald's interval, with half a question added to each of the four outcomes (Agresti and Min, 2005)."""
    count = len(differences) + 2
    won = differences.count(1) + 0.5
    lost = differences.count(-1) + 0.5
    mean = (won - lost) / count
    reach = Z * math.sqrt(won + lost - count * mean**2) / count
    return max(mean - reach, -1), min(mean + reach, 1)


def _is_binary(values: Sequence[float]) -> bool:
    return set(values) <= {0, 1}


def with_interval(mean: float, interval: Sequence[float] | None, sign: str = "") -> str:
    """As in "0.612 (0.592 to 0.631)"."""
    text = f"{mean:{sign}.3f}"
    return f"{text} ({interval[0]:{sign}.3f} to {interval[1]:{sign}.3f})" if interval else text
