"""The ranking of a set of runs, with all that its reader should know before trusting it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from lmexp.checks import UserError
from lmexp.comparison.by_key import ByKey, compare_by
from lmexp.comparison.groups import (
    Group,
    best_of,
    differing_fingerprints,
    experiments_of,
    group_runs,
    lead_over,
    name_groups,
    spelled,
)
from lmexp.comparison.metric import choose_metric, comparability_warnings, known_direction, why_not_comparable
from lmexp.comparison.saved_runs import SavedRun, is_number
from lmexp.comparison.statistics import MARGIN, Gap
from lmexp.evaluation.intervals import mean_interval, spread
from lmexp.tracking.commands import short_path
from lmexp.tracking.comparability import tokenizers_differ
from lmexp.tracking.keys import LENGTH_KEYS
from lmexp.tracking.metric import Metric


@dataclass(frozen=True)
class LeftOut:
    folder: Path
    name: str
    reason: str


@dataclass(frozen=True)
class Comparison:
    metric: Metric | None  # None, with no groups, if no run has finished
    confidence: float
    groups: list[Group]  # best first
    varied: list[str]  # the keys of their settings
    lead: Gap | None  # of the best over the next
    by: ByKey | None
    curve: str  # the validation metric that is comparable along the way
    left_out: list[LeftOut]
    warnings: list[str]
    margin: float = MARGIN  # two settings that differ by less are equal
    obstacle: str | None = None  # why the groups cannot be ranked; their order then means nothing

    @property
    def winner(self) -> SavedRun | None:
        return self.groups[0].runs[0] if self.groups and not self.obstacle else None

    def result(self) -> dict[str, Any]:
        """The keys of result.json."""
        assert self.metric
        return {
            "metric": self.metric.name,
            "higher_is_better": self.metric.higher_is_better,
            "confidence": self.confidence,
            "margin": self.margin,
            "best_mean": self.groups[0].mean if self.winner else None,
            "winner": str(self.winner.folder) if self.winner else None,
            "groups": [self._group(group) for group in self.groups],
            "lead": self._gap(self.lead),
            "by": self._by(self.by) if self.by else None,
            "left_out": [{"run": str(each.folder), "reason": each.reason} for each in self.left_out],
            "warnings": self.warnings,
        }

    def _group(self, group: Group) -> dict[str, Any]:
        return {
            "overrides": group.overrides,
            "runs": [str(run.folder) for run in group.runs],
            "seeds": [run.seed for run in group.runs],
            "mean": group.mean,
            "std": spread(group.scores),
            "interval": mean_interval(group.scores, self.confidence),
            "seconds_interval": mean_interval(group.numbers("seconds"), self.confidence),
        }

    def _gap(self, found: Gap | None) -> dict[str, Any] | None:
        if found is None:
            return None
        return asdict(found) | {
            "distinguishable": found.distinguishable,
            "outcome": found.outcome(self.margin),
        }

    def _time(self, name: str, values: list[float]) -> dict[str, Any]:
        return {
            name: fmean(values) if values else None,
            f"{name}_interval": mean_interval(values, self.confidence),
        }

    def _by(self, by: ByKey) -> dict[str, Any]:
        values = [
            {"value": entrant.name, **self._group(entrant.group), "behind": self._gap(entrant.behind)}
            | self._time("tokens_to_target", entrant.tokens_to_target)
            | self._time("seconds_to_target", entrant.seconds_to_target)
            for entrant in by.entrants
        ]
        return {
            "keys": by.keys,
            "values": values,
            "corrected_for": by.corrected_for,
            "target": {by.curve: by.target},
            "other_defaults": by.other_defaults,
        }


def compare_runs(
    runs: Sequence[SavedRun],
    metric_name: str | None = None,
    by: Sequence[str] = (),
    confidence: float = 0.95,
    higher_is_better: bool | None = None,
    margin: float = MARGIN,
) -> Comparison:
    reasons = {run: run.problem for run in runs if run.problem}
    finished = [run for run in runs if not run.problem]
    if not any(run.numbers for run in finished):
        reasons |= dict.fromkeys(finished, "finished, with no number to rank by")
        return Comparison(None, confidence, [], [], None, None, "val_loss", _left_out(reasons, runs), [])
    metric = choose_metric([run for run in finished if run.numbers], metric_name, higher_is_better)
    ranked = [run for run in finished if metric.name in run.numbers]
    reasons |= {run: f"its result has no {metric.name}" for run in finished if metric.name not in run.numbers}

    failed = [run for run in runs if run.problem]
    unstable = _unstable_runs(ranked, [run for run in failed if run.diverged])
    if len(unstable) < len(ranked):
        reasons |= unstable
        ranked = [run for run in ranked if run not in unstable]
        failed += unstable

    groups, repeats = group_runs(ranked, metric, apart=[key for key in by if ranked[0].is_setting(key)])
    reasons |= dict.fromkeys(repeats, "it repeats the settings and the seed of another run")
    for key in by:
        if not any(run.is_setting(key) and key in run.values for run in ranked):
            choices = ", ".join(name_groups(groups, [])) or "none"
            raise UserError(f"task.by: {key} is not a setting to compare by. Those that vary: {choices}.")
    varied = name_groups(groups, failed, by)
    is_per_byte = tokenizers_differ([run.inputs for run in ranked]) or "bits_per_byte" in metric.name
    curve = "val_bits_per_byte" if is_per_byte else "val_loss"
    if not any(curve in run.numbers for run in ranked) and (headline := ranked[0].headline):
        curve = headline.name.removeprefix("best_") if headline.name.startswith("best_") else curve
    left_out = _left_out(reasons, runs)
    if obstacle := why_not_comparable(ranked, metric):
        groups.sort(key=lambda group: group.label)
        return Comparison(
            metric, confidence, groups, varied, None, None, curve, left_out, [obstacle], margin, obstacle
        )
    by_key = compare_by(groups, list(by), confidence, curve) if by else None

    warnings = comparability_warnings(ranked, metric, varied)
    for name in differing_fingerprints(ranked):
        if any(name in run.inputs.code for run in ranked):
            warnings.append(f"The runs were made with different versions of {name}.")
    if ranked[0] in unstable:
        warnings.append("Every setting diverged with some seed. The means are of the other seeds only.")
    if higher_is_better is None and known_direction(ranked, metric.name) is None:
        warnings.append(
            f"Nothing says which way {metric.name} is better, so higher is taken. "
            "If that is wrong, add task.higher_is_better=false."
        )
    finalists = [entrant.group for entrant in by_key.entrants] if by_key else _best_of_each_kind(groups)
    for best in finalists:
        # A run that diverged shows a limit of the range, as a bad result does.
        warnings += _edge_warnings(best, [*ranked, *(run for run in failed if run.diverged)], by)
    if len(groups) > 1 and metric.cost(groups[0].mean) > metric.cost(groups[1].mean):
        warnings.append(
            "The settings ran different seeds. The first is the best on the seeds that they share."
        )
    lead = lead_over(groups[0], groups[1], confidence, finalists) if len(groups) > 1 else None
    return Comparison(metric, confidence, groups, varied, lead, by_key, curve, left_out, warnings, margin)


def _unstable_runs(finished: list[SavedRun], diverged: list[SavedRun]) -> dict[SavedRun, str]:
    """Those whose setting diverged with another seed, with the reason. A mean of the survivors would flatter it."""
    experiments = experiments_of([*finished, *diverged]) if diverged else {}
    seeds = {experiments[run]: run.seed for run in diverged}
    return {
        run: f"its setting diverged with seed {seeds[experiments[run]]}"
        for run in finished
        if experiments.get(run) in seeds
    }


def _best_of_each_kind(groups: Sequence[Group]) -> list[Group]:
    """A kind is what is left of the settings without their numbers, such as an optimizer."""
    kinds: dict[str, list[Group]] = {}
    for group in groups:
        kind = {key: value for key, value in group.settings.items() if not is_number(value)}
        kinds.setdefault(spelled(kind), []).append(group)
    return [best_of(members) for members in kinds.values()]


def _edge_warnings(best: Group, tried: Sequence[SavedRun], by: Sequence[str]) -> list[str]:
    """For each number of `best` that no run of its kind has tried on both sides."""
    first = best.runs[0]
    tuned = [key for key, value in best.settings.items() if is_number(value) and key not in by]
    kind = [key for key in best.settings if key not in tuned]
    peers = [run for run in tried if all(run.values.get(key) == first.values.get(key) for key in kind)]
    warnings = []
    for key in tuned:
        value = first.values[key]
        values = {run.values[key] for run in peers if is_number(run.values.get(key))}
        whose = " for " + " ".join(f"{key}={spelled(best.settings[key])}" for key in kind) if kind else ""
        if key in LENGTH_KEYS or value == min(values) == 0:  # longer is better, and nothing lies below "off"
            continue
        if len(values) == 1 and by:
            warnings.append(f"Only {key}={value} was tried{whose}, so it may not be at its best.")
        elif len(values) > 1 and value in (min(values), max(values)):
            end, beyond = ("lowest", "lower") if value == min(values) else ("highest", "higher")
            warnings.append(
                f"The best {key}{whose}, {value}, is at the edge of the swept range: the {end} that was "
                f"tried. Try {beyond} values."
            )
    return warnings


def _left_out(reasons: dict[SavedRun, str], runs: Sequence[SavedRun]) -> list[LeftOut]:
    """Each is named by the overrides that not every run has, or by its folder if it is in no sweep."""
    common = set.intersection(*(set(run.typed.values()) for run in runs)) if runs else set()
    one_sweep = len({run.folder.parent for run in runs}) == 1
    names = {run: " ".join(word for word in run.typed.values() if word not in common) for run in reasons}
    return [
        LeftOut(run.folder, names[run] if one_sweep and names[run] else short_path(run.folder), reason)
        for run, reason in reasons.items()
    ]
