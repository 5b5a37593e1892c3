"""`task.by`: each value of a key at its own best other settings, and the best of them against the rest."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lmexp.checks import UserError
from lmexp.comparison.groups import Group, best_of, lead_over, shown_value, spelled, varying
from lmexp.comparison.metric import known_direction
from lmexp.comparison.statistics import Gap
from lmexp.evaluation.intervals import spread, t_critical

NOISE_COVERAGE = 0.99  # a setting this clearly behind the best one could not have been picked in its place


@dataclass(frozen=True)
class Entrant:
    name: str  # such as optimizer=adamw
    group: Group  # its best
    tried: list[Group]
    behind: Gap | None  # the winner's lead; None for the winner
    tokens_to_target: list[float]  # of each seed
    seconds_to_target: list[float]


@dataclass(frozen=True)
class ByKey:
    keys: list[str]
    entrants: list[Entrant]  # best first
    corrected_for: int  # the comparisons that the intervals hold for at once
    curve: str  # the metric of `target`
    target: float | None  # the loss that every run of every entrant reaches
    other_defaults: dict[str, list[Any]]  # key: its value in each entrant


def compare_by(groups: Sequence[Group], keys: list[str], confidence: float, curve: str) -> ByKey:
    fields: dict[str, list[Group]] = {}
    for group in groups:
        name = " ".join(f"{key}={spelled(group.settings.get(key))}" for key in keys)
        fields.setdefault(name, []).append(group)
    if len(fields) < 2:
        raise UserError(
            f"task.by: every finished run has {next(iter(fields))}, so there is nothing to compare."
        )
    best = {name: best_of(tried) for name, tried in fields.items()}
    first = best_of(list(best.values()))
    names = sorted(best, key=lambda name: (best[name] is not first, groups.index(best[name])))
    chosen, winner = [best[name] for name in names], best[names[0]]

    # The best of many equal settings looks good by luck, and so does the widest of many gaps (Bonferroni).
    comparisons = _contenders(winner, fields[names[0]], groups) * math.comb(len(names), 2)
    level = 1 - (1 - confidence) / comparisons
    lowest = [[loss for _, loss in run.curve("tokens", curve)] for group in chosen for run in group.runs]
    falls = not known_direction(winner.runs, curve)  # a reward rises, and gets no target
    target = max(map(min, lowest)) if falls and all(lowest) else None
    entrants = [
        Entrant(
            name,
            group,
            fields[name],
            None if group is winner else lead_over(winner, group, level, chosen),
            *(_time_to(group, clock, curve, target) for clock in ("tokens", "seconds")),
        )
        for name, group in zip(names, chosen, strict=True)
    ]
    return ByKey(keys, entrants, comparisons, curve, target, _other_defaults(chosen))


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


def _time_to(group: Group, clock: str, curve: str, target: float | None) -> list[float]:
    """For each seed, where the loss first falls to `target`, between two evaluations."""
    if target is None:
        return []
    times = []
    for run in group.runs:
        points = run.curve(clock, curve)
        for (start, before), (end, loss) in itertools.pairwise(points[:1] + points):
            if loss <= target:
                times.append(
                    end - (end - start) * (target - loss) / (before - loss) if before > loss else end
                )
                break
    return times if len(times) == len(group.runs) else []


def _other_defaults(chosen: Sequence[Group]) -> dict[str, list[Any]]:
    """Settings that all entrants have, with values that differ though nobody swept them."""
    runs = [group.runs[0] for group in chosen]
    swept = {key: [shown_value(run, key) for run in runs] for group in chosen for key in group.settings}
    found: dict[str, list[Any]] = {}
    for key in sorted(varying(runs), key=lambda key: key.count(".")):
        values = [shown_value(run, key) for run in runs]
        name = key.rpartition(".")[2]
        # optimizer.lr only passes lr on.
        echo = any(
            known.rpartition(".")[2] == name and same == values for known, same in (swept | found).items()
        )
        is_plain = runs[0].is_setting(key) and not runs[0].roles.is_location(key)
        own = is_plain and key != "experiment" and not name.startswith("_")
        if own and not echo and all(key in run.values for run in runs):
            found[key] = values
    return found
