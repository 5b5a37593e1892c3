"""What a contest and a ladder share: the entrants, the values that their tuning starts from, and a run's score."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from lmexp.checks import UserError
from lmexp.comparison.contest.rules import Score, Values
from lmexp.comparison.contest.tuning import GRIDS
from lmexp.comparison.saved_runs import SavedRun, is_number
from lmexp.components import as_declared, components_in, target_of
from lmexp.experiments.search import Overrides
from lmexp.runtime.files import to_json
from lmexp.tasks.settings import TaskSettings
from lmexp.tracking.keys import flatten
from lmexp.tracking.metric import Metric


def combinations(swept: Mapping[str, list[str]], keys: Iterable[str]) -> dict[str, Overrides]:
    """By a name such as "model=llama optimizer=muon"."""
    choices = itertools.product(*(swept[key] for key in keys))
    return {" ".join(word.lstrip("+") for word in words): words for words in choices}


def starting_values(entrant: str, config: dict[str, Any], tuned_keys: list[str]) -> Values:
    values = dict(flatten(config))
    start: dict[str, Any] = {key: values.get(key) for key in tuned_keys}
    for key, value in start.items():
        if key == "seed" or not is_number(value) or (value <= 0 and key not in GRIDS):
            raise UserError(
                f"search.tune: {key} is tuned by factors from its value, which for {entrant} is {to_json(value)}. "
                "Give it a positive value to start from, or take it out."
            )
    # An integer is tuned over whole numbers only, which grad_clip=1 must not be.
    owners = {"": TaskSettings} | {
        prefix: target_of({"_target_": name}, prefix) for prefix, name in components_in(config)
    }
    for key, value in start.items():
        name = key.rpartition(".")[2]
        if owner := owners.get(key.removesuffix(name)):
            start[key] = as_declared(owner, name, value)
    return tuple(start.items())


def score_of(run: SavedRun, metric: Metric | None) -> Score:
    if run.problem or metric is None:
        return Score(None, diverged=run.diverged)
    if metric.name not in run.numbers:
        return Score(None, diverged=True)  # finishing without a finite number is as bad
    return Score(metric.cost(run.numbers[metric.name]))
