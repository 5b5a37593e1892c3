"""Runs that differ only in their seed, and the shortest way to tell such groups apart."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from lmexp.comparison.saved_runs import MACHINE, SavedRun
from lmexp.comparison.statistics import Gap, gap
from lmexp.tracking.commands import short_path
from lmexp.tracking.keys import ROUNDING_KEYS, matches
from lmexp.tracking.metric import Metric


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


def group_runs(
    runs: Sequence[SavedRun], metric: Metric, apart: Collection[str] = ()
) -> tuple[list[Group], list[SavedRun]]:
    """The groups, best first, and the runs that only repeat another. Keys in `apart` always part groups."""
    experiments = experiments_of(runs)
    # Where one experiment was run twice with one seed, it is the machine that is being compared.
    twins = _collect(runs, [(experiments[run], run.seed) for run in runs])
    keys = {key for same in twins for key in varying(same) if matches(key, MACHINE)} | set(apart)
    identities = [(experiments[run], *(spelled(run.values.get(key)) for key in keys)) for run in runs]

    groups, repeats = [], []
    for members in _collect(runs, identities):
        by_seed = _collect(members, [run.seed for run in members])
        repeats += [run for same in by_seed for run in same[1:]]
        firsts = sorted((same[0] for same in by_seed), key=lambda run: metric.cost(run.numbers[metric.name]))
        groups.append(Group(firsts, metric))
    ranked = sorted(groups, key=lambda group: metric.cost(group.mean))
    first = best_of(ranked)
    return [first, *(group for group in ranked if group is not first)], repeats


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
    versions = differing_fingerprints(ranked)
    if not versions and ranked[0].fingerprints:
        unsteady |= set(filter(ranked[0].roles.is_location, differing))  # the same files in another place
    differing += [
        key
        for run in others
        for key, word in run.typed.items()
        if not run.config and word != firsts[0].typed.get(key)
    ]
    typed = dict.fromkeys(key for run in (*ranked, *others) for key in run.typed)
    usable = [key for key in differing if ranked[0].is_setting(key) and key not in unsteady]
    keys = list(dict.fromkeys([*by, *(key for key in typed if key in usable)]))

    def distinct(keys: Iterable[str]) -> int:
        return len({tuple(spelled(run.values.get(key)) for key in keys) for run in firsts})

    # An edited YAML file or a continued run changes values that nobody typed.
    for key in sorted(
        usable, key=lambda key: (key.count("."), key not in firsts[0].record.get("choices", {}))
    ):
        if distinct([*keys, key]) > distinct(keys):
            keys.append(key)
    # An edited file is always named, since it may be the real cause of a lead.
    edited = [name for name in versions if any(name in run.inputs.code for run in firsts)]
    inputs = edited if distinct(keys) == len(groups) else versions
    for group, run in zip(groups, firsts, strict=True):
        group.settings = {key: shown_value(run, key) for key in keys if key in run.values}
        group.settings |= {f"{name} fingerprint": run.fingerprints.get(name, "")[:8] for name in inputs}
    return keys + [f"{name} fingerprint" for name in inputs]


def shown_value(run: SavedRun, key: str) -> Any:
    value = run.values.get(key)
    is_path = run.roles.is_location(key) and isinstance(value, str) and Path(value).is_absolute()
    return short_path(Path(str(value))) if is_path else value


def varying(runs: Sequence[SavedRun]) -> list[str]:
    """The keys on whose values `runs` do not agree."""
    keys = dict.fromkeys(key for run in runs for key in run.values)
    return [key for key in keys if any(run.values.get(key) != runs[0].values.get(key) for run in runs[1:])]


def differing_fingerprints(runs: Sequence[SavedRun]) -> list[str]:
    """The inputs and files of which these runs had several versions."""
    versions = {version for run in runs for version in run.fingerprints.items()}
    return sorted(name for name, count in Counter(name for name, _ in versions).items() if count > 1)


def experiments_of(runs: Sequence[SavedRun]) -> dict[SavedRun, str]:
    """For each run a text, which is equal for runs that differ only in their seed."""
    versions = differing_fingerprints(runs)
    rounding = [key for key in ROUNDING_KEYS if len({spelled(run.values.get(key)) for run in runs}) > 1]
    experiments = {}
    for run in runs:
        inputs = run.inputs
        identity = inputs.settings() | {"seed": None}
        identity |= {key: inputs.rounding(key) for key in rounding}
        identity |= {f"{name} fingerprint": run.fingerprints.get(name) for name in versions}
        if not inputs.fingerprints:  # then only the paths tell what it read
            identity |= {
                key: value for key, value in run.values.items() if value and run.roles.is_location(key)
            }
        experiments[run] = json.dumps(identity, sort_keys=True, default=str)
    return experiments


def _collect(runs: Sequence[SavedRun], identities: Sequence[Any]) -> list[list[SavedRun]]:
    collected = defaultdict(list)
    for run, identity in zip(runs, identities, strict=True):
        collected[identity].append(run)
    return list(collected.values())
