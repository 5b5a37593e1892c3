"""`search=ladder`: each entrant is tuned and trained at several sizes, for the laws of comparison/scaling/."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lmexp.checks import Count, UserError, listed
from lmexp.comparison.contest.rules import Score, Trial
from lmexp.comparison.metric import choose_metric, why_not_comparable
from lmexp.comparison.scaling.climb import FULLY_TUNED_RUNGS, Climb, seeds_of
from lmexp.comparison.scaling.estimate import FEWEST_SIZES
from lmexp.comparison.scaling.points import UNNAMED
from lmexp.experiments.entrants import combinations, score_of, starting_values
from lmexp.experiments.ladder_summary import Entrant, summarize_ladder
from lmexp.experiments.rungs import SHORTER, Rung
from lmexp.experiments.search import Overrides, Results, Search
from lmexp.experiments.sweep import SearchSweep
from lmexp.tracking import console
from lmexp.tracking.comparability import tokenizers_differ
from lmexp.tracking.keys import override_key

RUNS_TO_TUNE_A_KEY = 4  # about; three are the fewest


@dataclass
class Ladder(Search):
    """The entrants are all combinations of the swept values. Without any, there is one."""

    depths: list[Count]
    predict: Count | None
    tune: list[str] | str | None
    max_seeds: Count
    max_runs: Count | None

    implied_keys = (
        "size",
        "previews",
        "eval_interval",
        "warmup_ratio",
        "min_warmup_steps",
        "save_interval",
        "keep_checkpoints",
    )

    def __post_init__(self) -> None:
        self.depths = sorted(set(self.depths))
        if len(self.depths) < FEWEST_SIZES:
            raise UserError(f"search.depths: a law needs {FEWEST_SIZES} depths or more, as in [1,2,3].")
        if self.predict and self.predict <= self.depths[-1]:
            raise UserError(
                f"search.predict should be above the largest of search.depths, {self.depths[-1]}."
            )
        self._entrants: list[Entrant] = []
        # The tuning runs that were asked for, by entrant, depth and trial. Two warm-ups may give the same run.
        self._trials: dict[tuple[str, int, Trial], Overrides] = {}

    def next_runs(self, sweep: SearchSweep, results: Results) -> Iterator[Overrides]:
        self._entrants = self._entrants or self._plan(sweep)
        finished = [run for run in results.values() if not run.problem]
        # Runs with different tokenizers are measured again at the end, and checked then.
        if finished and not tokenizers_differ([run.inputs for run in finished]):
            obstacle = why_not_comparable(finished, choose_metric(finished, None, None))
            if obstacle:
                raise UserError(f"{obstacle} For a ladder, give all entrants one data.val_path.")
        for entrant in self._entrants:
            climb = entrant.climb = self._climb(entrant, results)
            for depth, values in climb.needed:
                overrides = entrant.rungs[depth].run(values, climb.seed)
                self._trials[entrant.name, depth, Trial("", values, climb.seed)] = overrides
                yield overrides
            yield from self._measurements(entrant, results)

    def progress(self, sweep: SearchSweep, results: Results) -> dict[str, Any]:
        facts = {}
        for entrant in self._entrants:
            needed = entrant.climb.needed
            facts[entrant.name] = f"at depth {needed[0][0]}" if needed else "its last seeds and lengths"
        # The largest run so far is the best guide, though a larger one gets more done in a second.
        timed = [run.numbers for run in results.values() if "seconds" in run.numbers]
        if timed:
            latest = max(timed, key=lambda numbers: numbers["parameters"] * numbers["tokens"])
            rate = 6 * latest["parameters"] * latest["tokens"] / latest["seconds"]
            minutes = sum(self._cost(entrant)[1] for entrant in self._entrants) / rate / 60
            facts["the whole ladder"] = (
                f"about {max(minutes, 1):,.0f} minute(s) of training for one worker, or less"
            )
        return facts

    def conclude(self, sweep: SearchSweep, results: Results) -> bool:
        is_complete = all(overrides in results for overrides in self.next_runs(sweep, results))
        is_budget_spent = self.max_runs is not None and len(results) >= self.max_runs
        runs = list(results.values())
        return summarize_ladder(self._entrants, runs, sweep, self.predict, is_complete, is_budget_spent)

    def _plan(self, sweep: SearchSweep) -> list[Entrant]:
        for word in sweep.overrides:
            if override_key(word) == "size.depth" or (override_key(word) == "seed" and "seed" in sweep.swept):
                raise UserError(f"A ladder chooses its depths and seeds. Drop {word}, and see search.depths.")
        tuned = [key for key in dict.fromkeys(listed(self.tune)) if key not in sweep.swept]
        entrants = []
        for name, words in combinations(sweep.swept, sweep.swept).items():
            rungs = {depth: Rung.of(sweep, words, depth) for depth in self.depths}
            defaults = {depth: starting_values(name, rung.config, tuned) for depth, rung in rungs.items()}
            climb = Climb(defaults, rungs[self.depths[0]].config["seed"], {})
            entrants.append(Entrant(name or UNNAMED, words, rungs, climb))
        self._announce(entrants, sweep)
        return entrants

    def _announce(self, entrants: list[Entrant], sweep: SearchSweep) -> None:
        rows = [
            [entrant.name, depth, rung.parameters, rung.tokens, seeds, f"{rung.flops:.1e}"]
            for entrant in entrants
            for (depth, rung), seeds in zip(entrant.rungs.items(), self._seeds(entrant), strict=True)
        ]
        console.table(
            "The ladder", ["entrant", "depth", "parameters", "tokens", "seeds", "FLOPs of a run"], rows
        )
        runs, flops = map(sum, zip(*map(self._cost, entrants), strict=True))
        times = flops / max(entrant.rungs[self.depths[-1]].flops for entrant in entrants)
        console.say(
            f"It will take about {runs} runs and {flops:.1e} FLOPs, as much as {times:.1f} of its largest runs."
        )
        for depth in filter(None, (self.depths[-1], self.predict)):
            rungs = [each.rungs.get(depth) or Rung.of(sweep, each.words, depth) for each in entrants]
            if (passes := max(rung.tokens / rung.epoch_tokens for rung in rungs)) > 1:
                console.warn(
                    f"At depth {depth} the data would repeat, in {passes:.1f} passes, which bends a scaling law. "
                    "Give more data, or lower size.tokens_per_parameter."
                )
                break

    def _seeds(self, entrant: Entrant) -> list[int]:
        return seeds_of([rung.flops for rung in entrant.rungs.values()], self.max_seeds)

    def _cost(self, entrant: Entrant) -> tuple[int, float]:
        """About how many runs and FLOPs the entrant takes in all."""
        runs, flops = 0, 0.0
        tuned = len(entrant.climb.defaults[self.depths[0]])
        for index, (rung, seeds) in enumerate(zip(entrant.rungs.values(), self._seeds(entrant), strict=True)):
            keys = tuned if index < FULLY_TUNED_RUNGS else min(tuned, 1)
            rejected = 0 if index == len(self.depths) - 1 else (RUNS_TO_TUNE_A_KEY - 1) * keys
            runs += rejected + seeds * (1 + len(SHORTER))
            flops += rung.flops * (rejected + seeds * rung.cost_of_a_seed)
        return runs, flops

    def _climb(self, entrant: Entrant, results: Results) -> Climb:
        scores: dict[int, dict[Trial, Score]] = defaultdict(dict)
        for (name, depth, trial), overrides in self._trials.items():
            if name == entrant.name and (run := results.get(overrides)):
                scores[depth][trial] = score_of(run, run.headline)
        return Climb(entrant.climb.defaults, entrant.climb.seed, scores).run()

    def _measurements(self, entrant: Entrant, results: Results) -> Iterator[Overrides]:
        """On each tuned rung, the whole run of each seed, and once that has finished, its shorter lengths."""
        for (depth, values), seeds in zip(entrant.climb.chosen.items(), self._seeds(entrant), strict=False):
            rung = entrant.rungs[depth]
            for seed in range(entrant.climb.seed, entrant.climb.seed + seeds):
                whole = rung.run(values, seed)
                yield whole
                if whole in results and not results[whole].problem:
                    yield from (rung.run(values, seed, share) for share in SHORTER)
