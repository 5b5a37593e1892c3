"""From run folders to each entrant's points."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lmexp.checks import UserError
from lmexp.comparison.groups import spelled
from lmexp.comparison.metric import choose_metric, why_not_comparable
from lmexp.comparison.saved_runs import SavedRun, is_number
from lmexp.comparison.scaling.estimate import Point
from lmexp.tracking.keys import EXTENSIBLE, LENGTH_KEYS

UNNAMED = "all"
SAME_LENGTH = 0.02  # seeds may see slightly different numbers of tokens


@dataclass
class Evidence:
    points: dict[str, list[Point]]  # by entrant
    metric: str = "loss"
    best_lrs: dict[str, list[tuple[float, float]]] = field(default_factory=dict)  # each with its parameters
    warnings: list[str] = field(default_factory=list)


def entrant_keys(runs: Sequence[SavedRun]) -> list[str]:
    """The typed keys that differ, and that are no numbers. A number is a size, a length, or was tuned."""
    keys = []
    for key in dict.fromkeys(key for run in runs for key in run.typed):
        values = [run.values.get(key) for run in runs]
        differs = len(set(map(spelled, values))) > 1
        is_scale = key == "size" or key in LENGTH_KEYS
        if differs and not is_scale and not all(map(is_number, values)) and runs[0].is_setting(key):
            keys.append(key)
    return keys


def entrant_of(run: SavedRun, keys: Sequence[str]) -> str:
    words = (run.typed.get(key) or f"{key}={spelled(run.values.get(key))}" for key in keys)
    return " ".join(word.lstrip("+") for word in words) or UNNAMED


def gather(runs: Sequence[SavedRun], keys: Sequence[str]) -> Evidence:
    """Each entrant's runs of the best settings at each size and length."""
    finished = [run for run in runs if not run.problem and {"parameters", "tokens"} <= run.numbers.keys()]
    if not finished:
        raise UserError("No run there is a finished training. Name a sweep of trainings, or a table.")
    metric = choose_metric(finished, None, None)
    if metric.higher_is_better:
        raise UserError(f"A scaling law needs a loss, but these runs are judged by {metric.name}.")
    if obstacle := why_not_comparable(finished, metric):
        raise UserError(obstacle)
    # A law is of finished runs, so it takes the last loss, and not the lowest along the way.
    last = metric.name.removeprefix("best_")
    is_per_byte = "bits_per_byte" in last  # which may have been measured again, on best/
    evidence = Evidence({}, last if last in finished[0].numbers and not is_per_byte else metric.name)

    usable = [
        run for run in finished if evidence.metric in run.numbers and not run.result.get("stopped_early")
    ]
    if unused := sum(not run.diverged for run in runs) - len(usable):
        evidence.warnings.append(f"{unused} run(s) do not count, since they did not train to their end.")
    by_entrant = defaultdict(list)
    for run in usable:
        by_entrant[entrant_of(run, keys)].append(run)
    for name, own in by_entrant.items():
        _add_entrant(evidence, name, own, [run for run in runs if run.diverged])
    return evidence


def _add_entrant(evidence: Evidence, name: str, runs: list[SavedRun], diverged: list[SavedRun]) -> None:
    evidence.points[name], lrs = [], {}
    for cell in _cells(runs):
        by_settings = defaultdict(list)
        for run in cell:
            by_settings[_settings(run, "seed")].append(run)
        # A setting that got more seeds than its rivals was chosen already, so one lucky run does not displace it.
        best = min(by_settings.values(), key=lambda same: (-len(same), _mean(same, evidence.metric)))
        if any(_settings(run, "seed") == _settings(best[0], "seed") for run in diverged):
            evidence.warnings.append(
                f"{name} diverged on a seed at {best[0].numbers['parameters']:,} parameters. "
                "Its law knows only the seeds that did not, so it is too hopeful."
            )
        evidence.points[name] += [_point(run, evidence.metric) for run in best]
        lrs[best[0].numbers["parameters"]] = best[0].config["lr"]  # the longest run's comes last
    evidence.best_lrs[name] = list(lrs.items())


def _cells(runs: list[SavedRun]) -> list[list[SavedRun]]:
    """The runs of one size and one length, from the smallest."""
    cells: list[list[SavedRun]] = []
    for run in sorted(runs, key=lambda run: (run.numbers["parameters"], run.numbers["tokens"])):
        first = cells[-1][0].numbers if cells else {}
        is_same_size = first.get("parameters") == run.numbers["parameters"]
        if is_same_size and run.numbers["tokens"] <= (1 + SAME_LENGTH) * first["tokens"]:
            cells[-1].append(run)
        else:
            cells.append([run])
    return cells


def _point(run: SavedRun, metric: str) -> Point:
    numbers = run.numbers
    parameters, tokens = numbers["parameters"], numbers["tokens"]
    # Under these schedules, runs that differ only in length are the same run up to the shorter one's decay.
    is_branch = run.config.get("schedule") in EXTENSIBLE
    identity = _settings(run, *LENGTH_KEYS, "size.tokens_per_parameter") if is_branch else run.folder
    flops = numbers.get("flops", 6 * parameters * tokens)  # earlier releases did not count them
    return Point(parameters, tokens, numbers[metric], identity, flops, numbers.get("seconds"))


def _settings(run: SavedRun, *ignored: str) -> str:
    return str({key: value for key, value in run.inputs.settings().items() if key not in ignored})


def _mean(runs: list[SavedRun], metric: str) -> float:
    return float(np.mean([run.numbers[metric] for run in runs]))
