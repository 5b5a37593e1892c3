"""Runs that differ only in their seed, and the shortest way to tell such groups apart."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from lmexp.comparison.saved_runs import SavedRun
from lmexp.comparison.statistics import Gap, gap
from lmexp.tracking.commands import short_path
from lmexp.tracking.experiment import LOCATIONS, RUNTIME_KEYS, experiment_of
from lmexp.tracking.metric import Metric

MACHINE = ("hardware", "compile")  # no part of an experiment, but people do compare them


@dataclass(eq=False)
class Group:
    runs: list[SavedRun]  # one for each seed, best first
    metric: Metric
    settings: dict[str, Any] = field(default_factory=dict)  # what tells it from the others

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={spelled(value)}" for key, value in self.settings.items()]

    @property
    def label(self) -> str:
        return " ".join(self.overrides) or "the common setting"

    @property
    def scores(self) -> list[float]:
        return [run.numbers[self.metric.name] for run in self.runs]

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    @property
    def costs(self) -> dict[int, float]:
        """By seed. Lower is better."""
        return {run.seed: self.metric.cost(run.numbers[self.metric.name]) for run in self.runs}

    def average(self, key: str) -> float | None:
        return fmean(found) if (found := self.numbers(key)) else None

    def numbers(self, key: str) -> list[float]:
        """Another number of the results, from each run that has it."""
        return [run.numbers[key] for run in self.runs if key in run.numbers]


def spelled(value: Any) -> str:
    """As in an override."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def is_setting(key: str) -> bool:
    root = key.split(".")[0]
    return key != "seed" and (root in MACHINE or root not in RUNTIME_KEYS)


def group_runs(
    runs: Sequence[SavedRun], metric: Metric, apart: Collection[str] = ()
) -> tuple[list[Group], list[SavedRun]]:
    """The groups, best first, and the runs that only repeat another. Keys in `apart` always part groups."""
    experiments = {run: _experiment(run) for run in runs}
    # Where one experiment was run twice with one seed, it is the machine that is being compared.
    twins = _collect(runs, [(experiments[run], run.seed) for run in runs])
    keys = {key for same in twins for key in varying(same) if key.split(".")[0] in MACHINE} | set(apart)
    identities = [(experiments[run], *(spelled(run.values.get(key)) for key in keys)) for run in runs]

    groups, repeats = [], []
    for members in _collect(runs, identities):
        by_seed = _collect(members, [run.seed for run in members])
        repeats += [run for same in by_seed for run in same[1:]]
        firsts = sorted((same[0] for same in by_seed), key=lambda run: metric.cost(run.numbers[metric.name]))
        groups.append(Group(firsts, metric))
    ranked = sorted(groups, key=lambda group: metric.cost(group.mean))
    first = best_of(ranked)
    return sorted(ranked, key=lambda group: group is not first), repeats


def best_of(groups: Sequence[Group]) -> Group:
    """Judged on the seeds that two settings share: a lucky seed must not outrank a mean that holds it too."""
    best, *rest = sorted(groups, key=lambda group: -len(group.runs))
    for group in rest:
        if gap(group.costs, best.costs, 0.5).mean > 0:
            best = group
    return best


def lead_over(best: Group, other: Group, confidence: float, field: Sequence[Group]) -> Gap:
    """With the noise pooled over the whole `field`."""
    return gap(
        best.costs, other.costs, confidence, [each.costs for each in field if each not in (best, other)]
    )


def name_groups(groups: Sequence[Group], others: Sequence[SavedRun], by: Sequence[str] = ()) -> list[str]:
    """Give each group its `settings`, and return their keys: what was typed and varies, as far as that does.

    `others` have no result. They count, so that a sweep's one survivor is still named by its values.
    """
    ranked = [run for group in groups for run in group.runs]
    firsts = [group.runs[0] for group in groups]
    unsteady = {key for group in groups for key in varying(group.runs)}
    differing = varying([*firsts, *(run for run in others if run.config)])
    if len({spelled(run.fingerprints) for run in ranked}) == 1 and ranked[0].fingerprints:
        unsteady |= set(filter(LOCATIONS.fullmatch, differing))  # the same files in another place
    differing += [
        key
        for run in others
        for key, word in run.typed.items()
        if not run.config and word != firsts[0].typed.get(key)
    ]
    typed = dict.fromkeys(key for run in (*ranked, *others) for key in run.typed)
    usable = [key for key in differing if is_setting(key) and key not in unsteady]
    keys = list(dict.fromkeys([*by, *(key for key in typed if key in usable)]))

    def distinct(keys: Iterable[str]) -> int:
        return len({tuple(spelled(run.values.get(key)) for key in keys) for run in firsts})

    # An edited YAML file or a continued run changes values that nobody typed.
    for key in sorted(
        usable, key=lambda key: (key.count("."), key not in firsts[0].record.get("choices", {}))
    ):
        if distinct([*keys, key]) > distinct(keys):
            keys.append(key)
    inputs = [] if distinct(keys) == len(groups) else list(firsts[0].fingerprints)
    inputs = [name for name in inputs if len({run.fingerprints.get(name) for run in firsts}) > 1]
    for group, run in zip(groups, firsts, strict=True):
        group.settings = {key: shown_value(run, key) for key in keys if key in run.values}
        group.settings |= {f"{name} fingerprint": run.fingerprints.get(name, "")[:8] for name in inputs}
    return keys + [f"{name} fingerprint" for name in inputs]


def shown_value(run: SavedRun, key: str) -> Any:
    value = run.values.get(key)
    is_path = LOCATIONS.fullmatch(key) and isinstance(value, str) and Path(value).is_absolute()
    return short_path(Path(str(value))) if is_path else value


def varying(runs: Sequence[SavedRun]) -> list[str]:
    """The keys on whose values `runs` do not agree."""
    keys = dict.fromkeys(key for run in runs for key in run.values)
    return [key for key in keys if any(run.values.get(key) != runs[0].values.get(key) for run in runs[1:])]


def _experiment(run: SavedRun) -> str:
    settings = {key: value for key, value in experiment_of(run.config).items() if key != "seed"}
    inputs = run.fingerprints or {
        key: value for key, value in run.values.items() if value and LOCATIONS.fullmatch(key)
    }
    return json.dumps([settings, inputs], sort_keys=True, default=str)


def _collect(runs: Sequence[SavedRun], identities: Sequence[Any]) -> list[list[SavedRun]]:
    collected = defaultdict(list)
    for run, identity in zip(runs, identities, strict=True):
        collected[identity].append(run)
    return list(collected.values())
