"""Tuning one entrant on one seed. It is a pure function of the scores so far, so it can start again at any time."""

import itertools
import math
from dataclasses import dataclass, field

from lmexp.comparison.contest.rules import Scores, Trial, Values

GRIDS = {"warmup_ratio": (0.05, 0.2, 0.5)}
CEILINGS = {"decay_ratio": 1.0, "dropout": 0.9}
LONGEST_WALK = 14  # doublings from the start, either way
MOST_CRASHES = 2  # in a row, before a walk gives up that direction


class _Waiting(Exception):
    """For the scores of some trials."""


@dataclass
class Tuning:
    entrant: str
    seed: int
    scores: Scores
    values: Values  # the best so far
    keys: list[str] | None = None  # to tune; None is all that have a value
    needed: list[Trial] = field(default_factory=list)
    tried: set[Trial] = field(default_factory=set)
    # Keys whose best value lacks a worse "lower" or "higher" one.
    edges: dict[str, str] = field(default_factory=dict)

    @property
    def has_result(self) -> bool:
        score = self.scores.get(Trial(self.entrant, self.values, self.seed))
        return score is not None and score.cost is not None and not score.diverged

    @property
    def has_failed(self) -> bool:
        """It is over, and none of its runs finished."""
        return bool(self.tried) and not (self.needed or self.has_result)

    def run(self) -> "Tuning":
        """Each key in turn. The first, which is usually lr, is bracketed again at the end."""
        keys = [key for key, _ in self.values if self.keys is None or key in self.keys]
        if len(keys) > 1:
            keys.append(keys[0])
        try:
            for key in keys:
                if key in GRIDS:
                    self._try_grid(key)
                else:
                    self._bracket(key)
                if not self.has_result:
                    break
            self._costs({0: self.values})  # the only run, if no key is tuned
        except _Waiting:
            pass
        return self

    def _try_grid(self, key: str) -> None:
        candidates = dict(enumerate([self.values, *(self._with(key, value) for value in GRIDS[key])]))
        costs = self._costs(candidates)
        self.values = candidates[min(costs, key=costs.__getitem__, default=0)]

    def _bracket(self, key: str) -> None:
        """Walk by factors of 2 until the best value has a worse one on each side. A crash is not a worse one."""
        ladder = self._ladder(key)
        places: set[int] = {place for place in (-1, 0, 1) if place in ladder}
        while True:
            costs = self._costs({place: ladder[place] for place in sorted(places)})
            if not costs:
                return
            best = min(costs, key=costs.__getitem__)
            open_sides = _open_sides(costs, best)
            steps = {max(places) + 1 if side > 0 else min(places) - 1 for side in open_sides}
            steps = {
                step
                for step in steps
                if step in ladder and min(abs(step - each) for each in costs) <= MOST_CRASHES
            }
            if not steps:
                break
            places |= steps
        self.values = ladder[best]
        self.edges.pop(key, None)
        for side in open_sides:
            if best + side in ladder or abs(best) == LONGEST_WALK:  # or else no such value exists
                self.edges[key] = "higher" if side > 0 else "lower"

    def _ladder(self, key: str) -> dict[int, Values]:
        start = dict(self.values)[key]
        ladder = {0: self.values}
        for place in itertools.chain(range(-LONGEST_WALK, 0), range(1, LONGEST_WALK + 1)):
            value = start * 2.0**place
            if value <= CEILINGS.get(key, math.inf) and not (isinstance(start, int) and value < 1):
                ladder[place] = self._with(key, int(value) if isinstance(start, int) else value)
        return ladder

    def _with(self, key: str, value: float) -> Values:
        return tuple((dict(self.values) | {key: value}).items())

    def _costs(self, candidates: dict[int, Values]) -> dict[int, float]:
        """Of those that did not crash. One that diverged is worse than any other."""
        trials = {place: Trial(self.entrant, values, self.seed) for place, values in candidates.items()}
        self.needed = list(dict.fromkeys(trial for trial in trials.values() if trial not in self.scores))
        if self.needed:
            raise _Waiting
        self.tried.update(trials.values())
        scores = {place: self.scores[trial] for place, trial in trials.items()}
        return {
            place: math.inf if score.diverged or score.cost is None else score.cost
            for place, score in scores.items()
            if not score.crashed
        }


def _open_sides(costs: dict[int, float], best: int) -> list[int]:
    """The directions, −1 and 1, in which no value has been tried. Of equal costs, `best` has the lowest value.

    A tie closes a side, or a setting that stops mattering, such as a high grad_clip, would be doubled for ever.
    """
    if costs[best] == math.inf:
        return [-1]
    if len(set(costs.values())) == 1:
        return [-1, 1]
    return [side for side in (-1, 1) if not any((place - best) * side > 0 for place in costs)]
