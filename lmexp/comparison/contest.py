"""`task.by`: each value of a key at its own best other settings, and the best of them against the rest."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from lmexp.checks import UserError
from lmexp.comparison.groups import Group, is_setting, shown_value, spelled, varying
from lmexp.comparison.statistics import Gap, gap, spread, t_critical
from lmexp.tracking.experiment import LOCATIONS

NOISE_COVERAGE = 0.99  # a setting this clearly behind the best one could not have been picked in its place


@dataclass(frozen=True)
class Entrant:
    name: str  # such as optimizer=adamw
    group: Group  # its best
    tried: list[Group]
    behind: Gap | None  # the winner's lead; None for the winner
    tokens_to_target: float | None
    seconds_to_target: float | None


@dataclass(frozen=True)
class Contest:
    keys: list[str]
    entrants: list[Entrant]  # best first
    corrected_for: int  # the comparisons that the intervals hold for at once
    curve: str  # the metric of `target`
    target: float | None  # the loss that every run of every entrant reaches
    other_defaults: dict[str, list[Any]]  # key: its value in each entrant


def hold_contest(groups: Sequence[Group], keys: list[str], confidence: float, curve: str) -> Contest:
    fields: dict[str, list[Group]] = {}
    for group in groups:
        name = " ".join(f"{key}={spelled(group.settings.get(key))}" for key in keys)
        fields.setdefault(name, []).append(group)
    if len(fields) < 2:
        raise UserError(
            f"task.by: every finished run has {next(iter(fields))}, so there is nothing to compare."
        )
    best = {name: _tuned(tried) for name, tried in fields.items()}
    names = sorted(best, key=lambda name: groups.index(best[name]))
    chosen, winner = [best[name] for name in names], best[names[0]]

    # The best of many equal settings looks good by luck, and so does the widest of many gaps (Bonferroni).
    comparisons = _contenders(winner, fields[names[0]], groups) * math.comb(len(names), 2)
    level = 1 - (1 - confidence) / comparisons
    lowest = [[loss for _, loss in run.curve("tokens", curve)] for group in chosen for run in group.runs]
    target = max(map(min, lowest)) if all(lowest) else None
    entrants = [
        Entrant(
            name,
            group,
            fields[name],
            None if group is winner else gap(winner.costs, group.costs, level),
            *(_time_to(group, clock, curve, target) for clock in ("tokens", "seconds")),
        )
        for name, group in zip(names, chosen, strict=True)
    ]
    return Contest(keys, entrants, comparisons, curve, target, _other_defaults(chosen))


def _tuned(tried: Sequence[Group]) -> Group:
    """Judged on the seeds that two settings share: a lucky seed must not outrank a mean that holds it too."""
    best, *rest = sorted(tried, key=lambda group: -len(group.runs))
    for group in rest:
        if gap(group.costs, best.costs, 0.5).mean > 0:
            best = group
    return best


def _contenders(best: Group, tried: Sequence[Group], groups: Sequence[Group]) -> int:
    """How many of the settings lie within the noise of `best`, itself included."""
    repeated = [group for group in groups if len(group.runs) > 1]
    df = sum(len(group.runs) - 1 for group in repeated)
    if not df:
        return 1
    pooled = sum((spread(group.scores) or 0) ** 2 * (len(group.runs) - 1) for group in repeated) / df
    reach = t_critical(NOISE_COVERAGE, df) * math.sqrt(pooled)
    return sum(
        group.metric.cost(group.mean - best.mean)
        <= reach * math.sqrt(1 / len(group.runs) + 1 / len(best.runs))
        for group in tried
    )


def _time_to(group: Group, clock: str, curve: str, target: float | None) -> float | None:
    """The mean over seeds of where the loss first falls to `target`, between two evaluations."""
    if target is None:
        return None
    times = []
    for run in group.runs:
        points = run.curve(clock, curve)
        for (start, before), (end, loss) in itertools.pairwise(points[:1] + points):
            if loss <= target:
                times.append(
                    end - (end - start) * (target - loss) / (before - loss) if before > loss else end
                )
                break
    return fmean(times) if len(times) == len(group.runs) else None


def _other_defaults(chosen: Sequence[Group]) -> dict[str, list[Any]]:
    """Settings that all entrants have, with values that differ though nobody swept them."""
    runs = [group.runs[0] for group in chosen]
    swept = {key: [shown_value(run, key) for run in runs] for group in chosen for key in group.settings}
    found: dict[str, list[Any]] = {}
    for key in sorted(varying(runs), key=lambda key: key.count(".")):
        values, name = [shown_value(run, key) for run in runs], key.rpartition(".")[2]
        # optimizer.lr only passes lr on.
        echo = any(
            known.rpartition(".")[2] == name and same == values for known, same in (swept | found).items()
        )
        own = (
            is_setting(key)
            and not LOCATIONS.fullmatch(key)
            and key != "experiment"
            and not name.startswith("_")
        )
        if own and not echo and all(key in run.values for run in runs):
            found[key] = values
    return found
