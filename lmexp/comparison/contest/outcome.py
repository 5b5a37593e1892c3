"""What a contest found, and verdict.json."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from lmexp.comparison.contest.procedure import Standing, Verdict
from lmexp.comparison.contest.rules import LEVEL, Trial
from lmexp.comparison.saved_runs import SavedRun
from lmexp.evaluation.intervals import mean_interval, spread
from lmexp.tracking.metric import Metric

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Stage:
    """One contest. With `search.across` there is one for each value of that key."""

    name: str  # such as size=tiny, or empty
    standing: Standing
    metric: Metric | None  # None until a run has finished
    runs: dict[Trial, SavedRun]
    obstacle: str | None = None  # why its runs cannot be compared, which ends it without a verdict

    @property
    def needed(self) -> list[Trial]:
        return [] if self.obstacle else self.standing.needed

    def scores(self, entrant: str) -> list[float]:
        """Empty for an entrant that diverged, since the mean of its other seeds would flatter it."""
        if not self.metric or entrant in self.standing.diverged:
            return []
        return [self.metric.value_of(cost) for cost in self.standing.costs.get(entrant, {}).values()]

    def fresh_runs(self, entrant: str) -> list[SavedRun]:
        seeds = sorted([*self.standing.costs.get(entrant, ()), *self.standing.diverged.get(entrant, ())])
        return [self.runs[self.standing.fresh_trial(entrant, seed)] for seed in seeds]

    def all_fresh_runs(self) -> list[SavedRun]:
        return [run for entrant in self.ranked for run in self.fresh_runs(entrant)]

    def tuning_runs(self) -> list[SavedRun]:
        return [run for trial, run in self.runs.items() if trial.seed == self.standing.rules.tuning_seed]

    @property
    def ranked(self) -> list[str]:
        """Best first. Entrants that diverged follow, and then those that crashed, whatever their other runs gave."""
        standing = self.standing

        def place(entrant: str) -> tuple[int, float]:
            if entrant in standing.diverged:
                return 1, len(standing.diverged[entrant])
            if standing.has_failed(entrant):
                return 2, 0
            costs = standing.costs.get(entrant)
            return 0, fmean(costs.values()) if costs else math.inf

        return list(standing.tunings) if self.obstacle else sorted(standing.tunings, key=place)

    @property
    def leading_run(self) -> SavedRun | None:
        first = self.ranked[0]
        if self.obstacle or self.standing.has_failed(first):
            return None
        return next(iter(self.fresh_runs(first)), None)

    @property
    def verdicts(self) -> list[Verdict]:
        if self.obstacle:
            return []
        place = self.ranked.index
        return sorted(
            self.standing.verdicts.values(), key=lambda each: (place(each.ahead), place(each.behind))
        )

    def result(self) -> dict[str, Any]:
        return {
            "metric": asdict(self.metric) if self.metric else None,
            "entrants": [self._entrant(name) for name in self.ranked],
            "verdicts": [asdict(verdict) for verdict in self.verdicts],
        }

    def _entrant(self, name: str) -> dict[str, Any]:
        tuning = self.standing.tunings[name]
        scores = self.scores(name)
        runs = self.fresh_runs(name)
        seconds, parameters, flops = (
            [run.numbers[key] for run in runs if key in run.numbers]
            for key in ("seconds", "parameters", "flops")
        )
        return {
            "name": name,
            "tuned": dict(tuning.values),
            "tuning_seeds": [tuning.seed],
            "settings_tried": max(len(tuning.tried), 1),
            "seeds": [run.seed for run in runs],
            "diverged_seeds": self.standing.diverged.get(name, []),
            "mean": fmean(scores) if scores else None,
            "std": spread(scores),
            "seconds": fmean(seconds) if seconds else None,
            "seconds_interval": mean_interval(seconds, 1 - LEVEL),
            "parameters": round(fmean(parameters)) if parameters else None,
            "flops": fmean(flops) if flops else None,
            "runs": [run.folder.name for run in runs],
        }

    def open_points(self) -> Iterator[str]:
        if self.obstacle:
            yield self.obstacle
            return
        for name, seeds in self.standing.crashed.items():
            yield f"{name} crashed with seed {seeds[0]}, so it is not judged further until that run succeeds."
        for name, tuning in self.standing.tunings.items():
            if tuning.needed:
                yield f"{name} is still being tuned."
            elif tuning.has_failed:
                yield f"{name} has no run that finished, so it is not judged."
        if self.standing.next_look:
            for first, second in self.standing.open_pairs:
                yield f"{first} against {second} awaits the look at {self.standing.next_look} seeds."

    def warnings(self) -> Iterator[str]:
        for name, tuning in self.standing.tunings.items():
            for key, side in tuning.edges.items():
                yield f"The tuned {key} of {name} is at an edge: no {side} value gave a worse result."
        for name, seeds in self.standing.diverged.items():
            yield f"{name} diverged with seed {seeds[0]}, so it has no mean, and loses to entrants that did not."


@dataclass(frozen=True)
class Trend:
    """How a pair's lead changes from the first stage to the last. It is `ahead`'s in the first."""

    ahead: str
    behind: str
    leads: list[float]
    change: float
    interval: tuple[float, float]
    outcome: str  # grows, shrinks or unclear


def trends(stages: Sequence[Stage]) -> Iterator[Trend]:
    if len(stages) < 2 or any(stage.obstacle for stage in stages):
        return
    for pair, first in stages[0].standing.verdicts.items():
        verdicts = [stage.standing.verdicts[pair] for stage in stages]
        leads = [
            each.lead if each.ahead == first.ahead else -each.lead
            for each in verdicts
            if each.lead is not None
        ]
        intervals = [each.interval for each in verdicts if each.interval]
        if len(intervals) == len(stages):
            change = leads[-1] - leads[0]
            reach = math.hypot(*((high - low) / 2 for low, high in (intervals[0], intervals[-1])))
            direction = "grows" if change > 0 else "shrinks"
            outcome = direction if abs(change) > reach else "unclear"
            yield Trend(first.ahead, first.behind, leads, change, (change - reach, change + reach), outcome)


def verdict_file(stages: Sequence[Stage], warnings: list[str]) -> dict[str, Any]:
    """The top level is the last stage's."""
    still_open = open_points(stages)
    rules = stages[0].standing.rules
    result = {"format_version": FORMAT_VERSION, "finished": not still_open, **stages[-1].result()}
    result |= {"margin": rules.margin, "looks": rules.looks, "open": still_open, "warnings": warnings}
    if stages[0].name:
        result["across"] = [{"name": stage.name, **stage.result()} for stage in stages]
        result["trends"] = [asdict(trend) for trend in trends(stages)]
    return result


def open_points(stages: Sequence[Stage]) -> list[str]:
    return [at(stage, point) for stage in stages for point in stage.open_points()]


def at(stage: Stage, sentence: str) -> str:
    return f"At {stage.name}: {sentence}" if stage.name else sentence
