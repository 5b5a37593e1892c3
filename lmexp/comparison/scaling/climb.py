"""One entrant's way up a ladder. Like a contest's procedure, it is a pure function of the scores so far."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lmexp.comparison.contest.rules import Scores, Trial, Values
from lmexp.comparison.contest.tuning import Tuning

FULLY_TUNED_RUNGS = 2


@dataclass
class Climb:
    defaults: Mapping[int, Values]  # of the tuned keys, by depth, from the smallest
    seed: int
    scores: Mapping[int, Scores]  # by depth, of full-length runs
    chosen: dict[int, Values] = field(default_factory=dict)  # for each rung that is tuned
    optima: dict[int, float] = field(default_factory=dict)  # of the first key, where it was bracketed
    needed: list[tuple[int, Values]] = field(default_factory=list)
    edges: list[tuple[int, str, str]] = field(default_factory=list)  # a depth, a key and a side
    stuck_at: int | None = None  # a depth at which no run finished

    def run(self) -> "Climb":
        depths = list(self.defaults)
        for index, depth in enumerate(depths):
            start, scores = self.values_at(depth), self.scores.get(depth, {})
            if index < FULLY_TUNED_RUNGS:
                count = len(start)
            elif depth != depths[-1]:
                count = 1
            else:
                # The largest rung takes the trend on trust, unless that diverges.
                first_try = scores.get(Trial("", start, self.seed))
                count = 1 if first_try and first_try.diverged else 0
            tuning = Tuning("", self.seed, scores, start, keys=[key for key, _ in start[:count]]).run()
            if tuning.needed or not tuning.has_result:
                self.needed = [(depth, trial.values) for trial in tuning.needed]
                self.stuck_at = None if tuning.needed else depth
                break
            self.chosen[depth] = tuning.values
            self.edges += [(depth, key, side) for key, side in tuning.edges.items()]
            if start and count:
                self.optima[depth] = _optimum(tuning)
        return self

    def values_at(self, depth: float) -> Values:
        """The first key follows the trend of its optima, and the others keep their latest values."""
        if not self.chosen:
            return self.defaults[next(iter(self.defaults))]
        latest = self.chosen[max(self.chosen)]
        if not latest or not isinstance(latest[0][1], float):
            return latest
        log_depths, log_optima = np.log(list(self.optima)), np.log(list(self.optima.values()))
        if len(self.optima) > 1:
            value = math.exp(np.polyval(np.polyfit(log_depths, log_optima, 1), math.log(depth)))
        else:
            [(only, optimum)] = self.optima.items()
            value = optimum * self.defaults[int(depth)][0][1] / self.defaults[only][0][1]
        return ((latest[0][0], float(f"{value:.3g}")), *latest[1:])


def seeds_of(costs: Sequence[float], max_seeds: int) -> list[int]:
    """For each rung. Its further seeds cost at most half of one run of the largest."""
    return [min(1 + int(costs[-1] / cost / 2), max_seeds) for cost in costs]


def _optimum(tuning: Tuning) -> float:
    """The lowest point of a parabola through the best value and its two neighbours, which are factors of 2 away."""
    (key, best), *others = tuning.values
    scores = [
        tuning.scores.get(Trial("", ((key, best * factor), *others), tuning.seed)) for factor in (0.5, 1, 2)
    ]
    costs = [score.cost for score in scores if score and score.cost is not None and not score.diverged]
    if len(costs) < 3:
        return best
    lower, middle, higher = costs
    curvature = lower - 2 * middle + higher
    return best * 2 ** ((lower - higher) / (2 * curvature)) if curvature > 0 else best
