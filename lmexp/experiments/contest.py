"""`search=contest`: the procedure of comparison/contest/, as a search over the swept values."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from lmexp.checks import Count, NonNegative, UserError, listed
from lmexp.comparison.contest.outcome import Stage, at
from lmexp.comparison.contest.procedure import standing_of
from lmexp.comparison.contest.rules import Rules, Trial
from lmexp.comparison.metric import choose_metric, why_not_comparable
from lmexp.comparison.saved_runs import SavedRun
from lmexp.experiments.contest_summary import summarize_contest
from lmexp.experiments.entrants import combinations, score_of, starting_values
from lmexp.experiments.search import Overrides, Results, Search
from lmexp.experiments.sweep import SearchSweep
from lmexp.tasks.same_text import on_common_sample
from lmexp.tracking.metric import Metric


class Contest(Search):
    """The entrants are all combinations of the swept values. Each value of an `across` key is a stage."""

    def __init__(
        self,
        tune: list[str] | str,
        max_seeds: Annotated[int, Field(ge=3)],
        margin: NonNegative,
        max_runs: Count | None,
        across: list[str] | str | None,
        metric: str | None = None,
    ) -> None:
        self.tune, self.across = list(dict.fromkeys(listed(tune))), listed(across)
        self.max_seeds, self.margin, self.max_runs, self.metric = max_seeds, margin, max_runs, metric
        self._trials: dict[Overrides, tuple[str, Trial]] = {}  # all that were asked for, each with its stage

    def next_runs(self, sweep: SearchSweep, results: Results) -> Iterator[Overrides]:
        entrants, places = self._entrants(sweep), combinations(sweep.swept, self.across)
        for stage in self._stages(sweep, results):
            for trial in stage.needed:
                own = {**dict(trial.values), "seed": trial.seed}
                overrides = (
                    *places[stage.name],
                    *entrants[trial.entrant],
                    *(f"{k}={v}" for k, v in own.items()),
                )
                self._trials[overrides] = stage.name, trial
                yield overrides

    def progress(self, sweep: SearchSweep, results: Results) -> dict[str, Any]:
        stages, facts = self._stages(sweep, results), {}
        for stage in stages:
            standing = stage.standing
            if tuning := [name for name, each in standing.tunings.items() if each.needed]:
                facts[at(stage, "tuning")] = ", ".join(tuning)
            elif standing.needed:
                pairs = f"{len(standing.open_pairs)} of {len(standing.verdicts)} pair(s) open"
                facts[at(stage, "confirming")] = f"the look at {standing.next_look} seeds, with {pairs}"
        left = f"at most {sum(stage.standing.most_runs_left for stage in stages)} runs on fresh seeds"
        is_tuning = any(name.endswith("tuning") for name in facts)
        return facts | {"left": f"the tuning, then {left}" if is_tuning else left}

    def conclude(self, sweep: SearchSweep, results: Results) -> bool:
        stages = self._stages(sweep, results)
        keys = [key for key in sweep.swept if key not in self.across]
        is_budget_spent = self.max_runs is not None and len(results) >= self.max_runs
        summarize_contest(stages, sweep, keys, is_budget_spent)
        tunings = [tuning for stage in stages for tuning in stage.standing.tunings.values()]
        return not any(tuning.has_failed for tuning in tunings)

    def _entrants(self, sweep: SearchSweep) -> dict[str, Overrides]:
        if "seed" in sweep.swept:
            raise UserError(
                "A contest chooses its seeds. Give seed one value, and their number as search.max_seeds."
            )
        for key in self.across:
            if key not in sweep.swept:
                raise UserError(f"search.across={key} needs the values to go across, as in {key}=a,b.")
        entrants = combinations(sweep.swept, [key for key in sweep.swept if key not in self.across])
        if len(entrants) < 2:
            raise UserError("A contest needs two entrants or more, as in optimizer=luminav,muon,adamw.")
        return entrants

    def _stages(self, sweep: SearchSweep, results: Results) -> list[Stage]:
        entrants, stages = self._entrants(sweep), []
        tuned_keys = [key for key in self.tune if key not in sweep.swept]
        for name, place in combinations(sweep.swept, self.across).items():
            configs = {entrant: sweep.config_of((*place, *own)) for entrant, own in entrants.items()}
            starts = {
                entrant: starting_values(entrant, config, tuned_keys) for entrant, config in configs.items()
            }
            rules = Rules(
                starts, max(config["seed"] for config in configs.values()), self.max_seeds, self.margin
            )
            runs = {
                trial: results[overrides]
                for overrides, (stage, trial) in self._trials.items()
                if stage == name and overrides in results
            }
            # If the tokenizers differ, this loads the models and measures them again on one text.
            runs = dict(zip(runs, on_common_sample(list(runs.values()), self.metric), strict=True))
            finished = [run for run in runs.values() if not run.problem]
            metric = choose_metric(finished, self.metric, None, "search.metric") if finished else None
            if metric:
                _check_that_all_have(finished, metric)
            scores = {trial: score_of(run, metric) for trial, run in runs.items()}
            obstacle = why_not_comparable(finished, metric) if metric else None
            stages.append(Stage(name, standing_of(rules, scores), metric, runs, obstacle))
        return stages


def _check_that_all_have(runs: list[SavedRun], metric: Metric) -> None:
    """Otherwise a run without the number counts as diverged. One of another task has just not measured it."""
    measuring = {run.headline for run in runs if metric.name in run.numbers}
    for run in runs:
        if metric.name not in run.numbers and run.headline not in measuring:
            raise UserError(
                f"task={run.task} gives no {metric.name}. Name a number that every entrant has as search.metric, "
                "such as a scorer's with score_samples=100 scorers=[final_number]."
            )
