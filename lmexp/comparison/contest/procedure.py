"""The whole procedure, as a pure function from the scores so far to the verdicts and the runs that come next."""

import itertools
from dataclasses import dataclass, field, replace

from lmexp.comparison.contest.rules import Rules, Scores, Trial
from lmexp.comparison.contest.tuning import Tuning
from lmexp.comparison.statistics import Outcome, gap
from lmexp.evaluation.intervals import Interval


@dataclass(frozen=True)
class Verdict:
    ahead: str
    behind: str
    lead: float | None  # None until both have run a fresh seed
    interval: Interval | None
    outcome: Outcome
    seeds: int


@dataclass
class Standing:
    rules: Rules
    tunings: dict[str, Tuning]
    needed: list[Trial] = field(default_factory=list)
    costs: dict[str, dict[int, float]] = field(default_factory=dict)  # on fresh seeds
    verdicts: dict[tuple[str, str], Verdict] = field(default_factory=dict)
    next_look: int = 0  # the number of seeds that `needed` leads to; 0 while tuning

    def fresh_trial(self, entrant: str, seed: int) -> Trial:
        return Trial(entrant, self.tunings[entrant].values, seed)

    @property
    def open_pairs(self) -> list[tuple[str, str]]:
        return [pair for pair, verdict in self.verdicts.items() if verdict.outcome == "undecided"]

    @property
    def most_runs_left(self) -> int:
        """Of the confirming ones. How long tuning will take is not known."""
        running = {name for pair in self.open_pairs for name in pair}
        return sum(self.rules.max_seeds - len(self.costs.get(name, ())) for name in running)


def standing_of(rules: Rules, scores: Scores) -> Standing:
    tunings = {
        name: Tuning(name, rules.tuning_seed, scores, start).run() for name, start in rules.starts.items()
    }
    standing = Standing(rules, tunings, [trial for tuning in tunings.values() for trial in tuning.needed])
    for pair in itertools.combinations(tunings, 2):
        standing.verdicts[pair] = Verdict(*pair, None, None, "undecided", 0)
    if not standing.needed:
        _confirm(standing, scores)
    return standing


def _confirm(standing: Standing, scores: Scores) -> None:
    """A pair keeps the verdict of the first look that settles it. An entrant runs while it has an open pair."""
    for count in standing.rules.looks:
        pairs = [pair for pair in standing.open_pairs if all(standing.tunings[name].is_done for name in pair)]
        running = dict.fromkeys(name for pair in pairs for name in pair)
        trials = [
            standing.fresh_trial(name, seed) for seed in standing.rules.fresh_seeds(count) for name in running
        ]
        standing.needed = [trial for trial in trials if trial not in scores]
        if standing.needed:
            standing.next_look = count
            return
        standing.costs |= _costs_by_entrant(trials, scores)
        for pair in pairs:
            standing.verdicts[pair] = _judge(standing, pair)


def _costs_by_entrant(trials: list[Trial], scores: Scores) -> dict[str, dict[int, float]]:
    """A run that diverged counts as no better than the worst. One that crashed does not count."""
    worst = max((cost for trial in trials if (cost := scores[trial].cost) is not None), default=None)
    costs: dict[str, dict[int, float]] = {trial.entrant: {} for trial in trials}
    for trial in trials:
        cost = worst if scores[trial].diverged else scores[trial].cost
        if cost is not None:
            costs[trial.entrant][trial.seed] = cost
    return costs


def _judge(standing: Standing, pair: tuple[str, str]) -> Verdict:
    seeds = standing.costs[pair[0]].keys() & standing.costs[pair[1]].keys()
    if not seeds:
        return standing.verdicts[pair]
    costs = {name: {seed: standing.costs[name][seed] for seed in seeds} for name in pair}
    ahead, behind = sorted(pair, key=lambda name: sum(costs[name].values()))
    others = [each for name, each in standing.costs.items() if name not in pair]
    lead = gap(costs[ahead], costs[behind], standing.rules.confidence, others)
    if lead.interval is None and len(seeds) > 1:  # the seed changes nothing, so the lead is exact
        lead = replace(lead, interval=(lead.mean, lead.mean))
    # Tuning by factors of 2 leaves small real differences between equal methods. Those name no winner.
    outcome = "equal" if lead.is_within(standing.rules.margin) else lead.outcome(standing.rules.margin)
    return Verdict(ahead, behind, lead.mean, lead.interval, outcome, len(seeds))
