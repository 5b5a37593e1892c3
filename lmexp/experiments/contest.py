"""Holding a contest: round after round of jobs, until the procedure asks for no more."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from lmexp.checks import Count, NonNegative, UserError, listed
from lmexp.comparison.contest.outcome import Stage
from lmexp.comparison.contest.procedure import standing_of
from lmexp.comparison.contest.rules import Rules, Score, Trial, Values
from lmexp.comparison.contest.tuning import GRIDS
from lmexp.comparison.metric import choose_metric
from lmexp.comparison.saved_runs import SavedRun, is_number
from lmexp.data.mixture import build_data
from lmexp.experiments.user_code import code_fingerprints
from lmexp.runtime import processes
from lmexp.runtime.files import to_json
from lmexp.tracking import console, sweeps
from lmexp.tracking.experiment import flatten
from lmexp.tracking.metric import Metric
from lmexp.tracking.run import edited_files

Words = list[str]  # overrides


@dataclass(frozen=True)
class Search:
    """The keys of conf/search/contest.yaml."""

    tune: list[str] | str
    max_seeds: Annotated[int, Field(ge=3)]
    margin: NonNegative
    max_runs: Count | None
    across: list[str] | str | None
    metric: str | None = None

    @property
    def tuned_keys(self) -> list[str]:
        return list(dict.fromkeys(listed(self.tune)))

    @property
    def across_keys(self) -> list[str]:
        return listed(self.across)


@dataclass
class Contest:
    folder: Path
    search: Search
    common: Words
    entrants: dict[str, Words]
    stages: dict[str, Words]
    settle: Callable[[Words], dict[str, Any]]  # the config that a job with these overrides has
    launch: Callable[[Sequence[Words]], Sequence[str | None]]  # runs jobs, and gives the error of each
    runs: dict[str, dict[Trial, SavedRun]] = field(default_factory=dict)  # by stage
    rules: dict[str, Rules] = field(default_factory=dict)
    is_out_of_runs: bool = False
    _data_fingerprints: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for stage, words in self.stages.items():
            configs = {name: self.settle([*self.common, *words, *own]) for name, own in self.entrants.items()}
            starts = {name: self._start(name, config) for name, config in configs.items()}
            seed = max(config["seed"] for config in configs.values())
            self.rules[stage] = Rules(starts, seed, self.search.max_seeds, self.search.margin)
            self.runs[stage] = {}

    def hold(self) -> None:
        """What the folder already has is read, not run. The budget counts it too."""
        while wanted := [(stage.name, trial) for stage in self.state() for trial in stage.standing.needed]:
            budget = self.search.max_runs
            room = len(wanted) if budget is None else budget - sum(map(len, self.runs.values()))
            if room < 1:
                self.is_out_of_runs = True
                return
            missing = [job for job in wanted[:room] if not self._collect(*job)]
            if not missing:
                continue
            self._announce(len(missing))
            errors = self.launch([self._words(*job) for job in missing])
            for (stage, trial), error in zip(missing, errors, strict=True):
                if not self._collect(stage, trial):
                    record = {"overrides": self._words(stage, trial)}
                    self.runs[stage][trial] = SavedRun(self.folder, record=record, problem=f"failed: {error}")

    def state(self) -> list[Stage]:
        stages = []
        for name, runs in self.runs.items():
            metric = self._metric([run for run in runs.values() if not run.problem])
            scores = {trial: _score(run, metric) for trial, run in runs.items()}
            stages.append(Stage(name, standing_of(self.rules[name], scores), metric, runs))
        return stages

    def _start(self, entrant: str, config: dict[str, Any]) -> Values:
        values = dict(flatten(config))
        start: dict[str, Any] = {key: values.get(key) for key in self.search.tuned_keys}
        for key, value in start.items():
            if key == "seed" or not is_number(value) or (value <= 0 and key not in GRIDS):
                raise UserError(
                    f"search.tune: {key} is tuned by factors from its value, which for {entrant} is {to_json(value)}. "
                    "Give it a positive value to start from, or take it out."
                )
        return tuple(start.items())

    def _metric(self, finished: list[SavedRun]) -> Metric | None:
        try:
            return choose_metric(finished, self.search.metric, None) if finished else None
        except UserError as error:
            raise UserError(str(error).replace("task.metric", "search.metric")) from None

    def _words(self, stage: str, trial: Trial) -> Words:
        own = {**dict(trial.values), "seed": trial.seed}
        others = [*self.common, *self.stages[stage], *self.entrants[trial.entrant]]
        return [*others, *(f"{key}={value}" for key, value in own.items())]  # of two, Hydra takes the later

    def _collect(self, stage: str, trial: Trial) -> bool:
        """Take the trial's run from the folder, if it came to an end there with today's code and data."""
        config = self.settle(self._words(stage, trial))
        run = processes.on_main(lambda: self._current_run(config))
        if run:
            self.runs[stage][trial] = run
        return bool(run)

    def _current_run(self, config: dict[str, Any]) -> SavedRun | None:
        folder = sweeps.find_job(self.folder, config)
        run = SavedRun.read(folder) if folder else None
        if run is None or (run.problem and not run.diverged):
            return None
        if edited_files(run.record, code_fingerprints(config, in_sweep=True)):
            return None
        data = to_json(config["data"])
        if data not in self._data_fingerprints:
            self._data_fingerprints[data] = build_data(config["data"]).fingerprint
        return run if run.record["data_source"] in (None, self._data_fingerprints[data]) else None

    def _announce(self, count: int) -> None:
        stages, facts = self.state(), {}
        for stage in stages:
            prefix, standing = f"{stage.name}: " * bool(stage.name), stage.standing
            if tuning := [name for name, each in standing.tunings.items() if each.needed]:
                facts[f"{prefix}tuning"] = ", ".join(tuning)
            elif standing.needed:
                pairs = f"{len(standing.open_pairs)} of {len(standing.verdicts)} pair(s) open"
                facts[f"{prefix}confirming"] = f"the look at {standing.next_look} seeds, with {pairs}"
        left = sum(stage.standing.most_runs_left for stage in stages)
        is_tuning = any(name.endswith("tuning") for name in facts)
        facts["left"] = "the tuning, then " * is_tuning + f"at most {left} runs on fresh seeds"
        done = sum(map(len, self.runs.values()))
        console.facts(f"The contest, after {done} run(s), starts a round of {count}", facts)


def _score(run: SavedRun, metric: Metric | None) -> Score:
    value = run.numbers.get(metric.name) if metric else None
    cost = metric.cost(value) if metric and value is not None else None
    # A run that finished without a finite number is as bad as one that diverged.
    return Score(cost, diverged=run.diverged or (not run.problem and cost is None))
