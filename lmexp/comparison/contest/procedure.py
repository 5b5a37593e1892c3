"""The whole procedure, as a pure function from the scores so far to the verdicts and the runs that come next."""

import itertools
from dataclasses import dataclass, field, replace

from lmexp.comparison.contest.rules import Rules, Score, Scores, Trial
from lmexp.comparison.contest.tuning import Tuning
from lmexp.comparison.statistics import Outcome, gap
from lmexp.evaluation.intervals import Interval


@dataclass(frozen=True)
class Verdict:
    ahead: str
    behind: str
    lead: float | None  # None until both have run a fresh seed, and if one diverged
    interval: Interval | None
    outcome: Outcome
    seeds: int


@dataclass
class Standing:
    rules: Rules
    tunings: dict[str, Tuning]
    needed: list[Trial] = field(default_factory=list)
    costs: dict[str, dict[int, float]] = field(default_factory=dict)  # on fresh seeds
    diverged: dict[str, list[int]] = field(default_factory=dict)  # the fresh seeds on which an entrant did
    crashed: dict[str, list[int]] = field(default_factory=dict)
    verdicts: dict[tuple[str, str], Verdict] = field(default_factory=dict)
    next_look: int = 0  # the number of seeds that `needed` leads to; 0 while tuning

    def fresh_trial(self, entrant: str, seed: int) -> Trial:
        return Trial(entrant, self.tunings[entrant].values, seed)

    def has_failed(self, entrant: str) -> bool:
        """Then more seeds would tell nothing."""
        return entrant in self.diverged or entrant in self.crashed or self.tunings[entrant].has_failed

    @property
    def open_pairs(self) -> list[tuple[str, str]]:
        undecided = [pair for pair, verdict in self.verdicts.items() if verdict.outcome == "undecided"]
        return [pair for pair in undecided if not any(map(self.has_failed, pair))]

    @property
    def most_runs_left(self) -> int:
        """Of the confirming ones. How long tuning will take is not known."""
        running = {name for pair in self.open_pairs for name in pair}
        return sum(self.rules.max_seeds - len(self.costs.get(name, ())) for name in running)


def standing_of(rules: Rules, scores: Scores) -> Standing:
    tunings = {name: Tuning(name, rules.tuning_seed, scores, start) for name, start in rules.starts.items()}
    for tuning in tunings.values():
        if tuning.values:
            tuning.run()
    standing = Standing(rules, tunings, [trial for tuning in tunings.values() for trial in tuning.needed])
    for pair in itertools.combinations(tunings, 2):
        standing.verdicts[pair] = Verdict(*pair, None, None, "undecided", 0)
    if not standing.needed:
        _confirm(standing, scores)
    return standing


def _confirm(standing: Standing, scores: Scores) -> None:
    """A pair keeps the verdict of the first look that settles it. An entrant runs while it has an open pair."""
    for count in standing.rules.looks:
        pairs = standing.open_pairs
        running = dict.fromkeys(name for pair in pairs for name in pair)
        trials = [
            standing.fresh_trial(name, seed) for seed in standing.rules.fresh_seeds(count) for name in running
        ]
        standing.needed = [trial for trial in trials if trial not in scores]
        if standing.needed:
            standing.next_look = count
            return
        for trial in trials:
            _record(standing, trial, scores[trial])
        for pair in standing.open_pairs:
            standing.verdicts[pair] = _judge(standing, pair)
        _let_the_diverged_lose(standing)


def _record(standing: Standing, trial: Trial, score: Score) -> None:
    if score.cost is not None and not score.diverged:
        standing.costs.setdefault(trial.entrant, {})[trial.seed] = score.cost
        return
    failures = standing.diverged if score.diverged else standing.crashed
    failures.setdefault(trial.entrant, []).append(trial.seed)


def _let_the_diverged_lose(standing: Standing) -> None:
    """A divergence has no number to average, and is worse than any. It outranks a verdict of an earlier look."""
    for pair in standing.verdicts:
        ahead, behind = sorted(pair, key=lambda name: name in standing.diverged)
        if behind in standing.diverged:
            outcome: Outcome = "undecided" if standing.has_failed(ahead) else "better"
            seeds = len(standing.costs.get(behind, ())) + len(standing.diverged[behind])
            standing.verdicts[pair] = Verdict(ahead, behind, None, None, outcome, seeds)


def _judge(standing: Standing, pair: tuple[str, str]) -> Verdict:
    seeds = standing.costs[pair[0]].keys() & standing.costs[pair[1]].keys()
    costs = {name: {seed: standing.costs[name][seed] for seed in seeds} for name in pair}
    ahead, behind = sorted(pair, key=lambda name: sum(costs[name].values()))
    others = [each for name, each in standing.costs.items() if name not in pair]
    lead = gap(costs[ahead], costs[behind], standing.rules.confidence, others)
    if lead.interval is None:  # the seed changes nothing, so the lead is exact
        lead = replace(lead, interval=(lead.mean, lead.mean))
    outcome: Outcome
    # "equal" comes first, since tuning by factors of 2 leaves small real differences between equal methods.
    if lead.is_within(standing.rules.margin):
        outcome = "equal"
    elif lead.distinguishable:
        outcome = "better"
    else:
        outcome = "undecided"
    return Verdict(ahead, behind, lead.mean, lead.interval, outcome, len(seeds))
