"""What a contest found, as sentences and tables."""

from collections.abc import Sequence

from lmexp.comparison.contest.outcome import Stage, at, trends
from lmexp.comparison.contest.procedure import Verdict
from lmexp.comparison.contest.rules import LEVEL, Values
from lmexp.comparison.findings import COST_COLUMNS, Table, cost_cells, span
from lmexp.tracking.console import cell


def contest_sentences(stages: Sequence[Stage]) -> list[str]:
    said = [at(stage, _sentence(stage, verdict)) for stage in stages for verdict in stage.verdicts]
    for trend in trends(stages):
        verb = {"unclear": "shows no clear change"}.get(trend.outcome, trend.outcome)
        leads = ", ".join(
            f"{cell(lead)} at {stage.name}" for lead, stage in zip(trend.leads, stages, strict=True)
        )
        said.append(f"The lead of {trend.ahead} over {trend.behind} {verb}: {leads}.")
    if words := settling_overrides(stages):
        said.append(f"To settle what is undecided, hold a new contest with {' '.join(words)}.")
    return said


def _sentence(stage: Stage, verdict: Verdict) -> str:
    ahead, behind, rules = verdict.ahead, verdict.behind, stage.standing.rules
    diverged = stage.standing.diverged
    if ahead in diverged:
        return f"{ahead} and {behind} both diverged on fresh seeds, so neither is better."
    if behind in diverged and verdict.outcome == "better":
        return f"{ahead} is better than {behind}, which diverged on {len(diverged[behind])} of {verdict.seeds} seeds."
    if verdict.interval is None:
        return f"{ahead} and {behind} have not been compared."
    evidence = f"{cell(verdict.lead)} ({span(verdict.interval)}, {verdict.seeds} seeds)"
    if verdict.outcome == "better":
        return f"{ahead} is better than {behind}, by {evidence}."
    if verdict.outcome == "equal":
        return f"{ahead} and {behind} are equal within {rules.margin:g}: they differ by {evidence}."
    return f"It is undecided between {ahead} and {behind}: the first leads by {evidence}."


def settling_overrides(stages: Sequence[Stage]) -> list[str]:
    """For a new contest, if a pair is still undecided after its last look.

    More seeds in the same contest would raise the chance of a false winner, so these seeds are all new.
    """
    if any(stage.obstacle or stage.needed for stage in stages):
        return []
    if not any(stage.standing.open_pairs for stage in stages):
        return []
    rules = stages[0].standing.rules
    return [f"seed={rules.tuning_seed + rules.max_seeds + 1}", f"search.max_seeds={3 * rules.max_seeds}"]


def contest_summary(stages: Sequence[Stage]) -> str:
    total = sum(len(stage.runs) for stage in stages)
    tuning = sum(len(stage.tuning_runs()) for stage in stages)
    return (
        f"{total} runs: {tuning} tuned the entrants, and {total - tuning} on fresh seeds judge them, by "
        f"{_metrics(stages)}. All intervals hold together with {1 - LEVEL:.0%} confidence."
    )


def _metrics(stages: Sequence[Stage]) -> str:
    names = dict.fromkeys(str(stage.metric) for stage in stages if stage.metric)
    return " and ".join(names) or "their headline"


def contest_tables(stages: Sequence[Stage]) -> dict[str, Table]:
    """By a name for its file."""
    entrants, verdicts = [], []
    for stage in stages:
        lead = [stage.name] if stage.name else []
        for each in stage.result()["entrants"]:
            tuned = spell_values(tuple(each["tuned"].items())) or None
            numbers = each["settings_tried"], len(each["seeds"]), each["mean"], each["std"]
            costs = cost_cells(each["parameters"], each["flops"])
            seconds = each["seconds"], span(each["seconds_interval"])
            entrants.append([*lead, each["name"], tuned, *numbers, *costs, *seconds])
        for verdict in stage.verdicts:
            low, high = verdict.interval or (None, None)
            pair = verdict.ahead, verdict.behind
            verdicts.append([*lead, *pair, verdict.lead, low, high, verdict.seeds, verdict.outcome])
    across = ["at"] if stages[0].name else []
    columns = [
        "entrant",
        "tuned",
        "settings tried",
        "seeds",
        "mean",
        "std",
        *COST_COLUMNS,
        "seconds",
        "their interval",
    ]
    return {
        "entrants": Table(f"Entrants on fresh seeds, by {_metrics(stages)}", [*across, *columns], entrants),
        "verdicts": Table(
            f"Each pair's lead; the intervals hold together at {1 - LEVEL:.0%}",
            [*across, "ahead", "behind", "lead", "from", "to", "seeds", "outcome"],
            verdicts,
        ),
    }


def spell_values(values: Values) -> str:
    return " ".join(f"{key}={value:g}" for key, value in values)
