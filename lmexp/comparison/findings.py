"""A comparison as tables and sentences, the same for the terminal and the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lmexp.comparison.comparison import Comparison
from lmexp.comparison.contest import Contest
from lmexp.comparison.groups import Group, spelled
from lmexp.comparison.statistics import MOST_SEEDS, Gap, mean_interval, spread
from lmexp.tracking import console
from lmexp.tracking.console import cell

SHOWN_GROUPS = 30  # in the terminal; the report has all


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


def ranking(comparison: Comparison) -> Table:
    groups, keys = comparison.groups, comparison.varied
    repeated = any(len(group.runs) > 1 for group in groups)
    columns = ["rank", *keys, "seeds", "mean", *(["std", f"{_level(comparison)} interval"] * repeated)]
    rows: list[list[Any]] = [
        [rank, *(spelled(group.settings.get(key, "-")) for key in keys), len(group.runs), group.mean]
        + [spread(group.scores), _span(mean_interval(group.scores, comparison.confidence))] * repeated
        for rank, group in enumerate(groups, start=1)
    ]
    return Table(f"Ranked by {comparison.metric}", columns, rows)


def left_out(comparison: Comparison) -> Table:
    return Table("Not ranked", ["job", "reason"], [[each.name, each.reason] for each in comparison.left_out])


def contest_tables(comparison: Comparison, contest: Contest) -> list[Table]:
    entrants, by = contest.entrants, " and ".join(contest.keys)
    rows = [
        [
            entrant.name,
            " ".join(word for word in entrant.group.overrides if word.partition("=")[0] not in contest.keys)
            or None,
            len(entrant.tried),
            len(entrant.group.runs),
            entrant.group.mean,
            entrant.behind and entrant.behind.mean,
            entrant.behind and _span(entrant.behind.interval),
        ]
        for entrant in entrants
    ]
    columns = [
        by,
        "best with",
        "settings tried",
        "seeds",
        "mean",
        "behind by",
        f"{_level(comparison)} interval",
    ]
    tables = [Table(f"Each {by} at its best", columns, rows)]
    if contest.target is not None:
        rows = [
            [
                each.name,
                _whole(each.tokens_to_target),
                each.seconds_to_target and f"{each.seconds_to_target:,.1f}",
            ]
            for each in entrants
        ]
        title = f"To reach a {contest.curve} of {cell(contest.target)}"
        tables.append(Table(title, [by, "tokens", "seconds"], rows))
    if contest.other_defaults:
        rows = [[key, *map(spelled, values)] for key, values in contest.other_defaults.items()]
        tables.append(Table("Defaults that differ too", ["key", *(each.name for each in entrants)], rows))
    return tables


def resources(groups: Sequence[Group]) -> Table:
    """Whichever of speed, memory and size the results have."""
    formats = {
        "tokens_per_second": ("tokens/s", round),
        "seconds": ("seconds", "{:,.1f}".format),
        "peak_memory_bytes": ("peak memory", console.size),
        "parameters": ("parameters", round),
        "after.tokens_per_second": ("tokens/s", "{:,.1f}".format),
        "after.bytes": ("on disk", console.size),
    }
    known: dict[str, Any] = {
        key: how for key, how in formats.items() if any(group.average(key) for group in groups)
    }
    rows = [
        [group.label, *((value := group.average(key)) and show(value) for key, (_, show) in known.items())]
        for group in groups
    ]
    return Table(
        "Speed and memory", ["setting", *(name for name, _ in known.values())], rows if known else []
    )


def verdicts(comparison: Comparison) -> list[str]:
    groups, contest = comparison.groups, comparison.contest
    if not groups:
        return ["No job has a result to rank."]
    if contest:
        winner, *others = contest.entrants
        lines = [_verdict(comparison, winner.name, each.name, each.behind) for each in others if each.behind]
        if contest.corrected_for > 1 and any(each.behind and each.behind.interval for each in others):
            lines.append(
                f"The intervals are widened to hold for {contest.corrected_for} comparisons at once, "
                "since the winner was picked from several."
            )
        return lines
    if comparison.lead is None:
        return ["There is one setting, and no other to compare it with."]
    return [_verdict(comparison, groups[0].label, groups[1].label, comparison.lead)]


def show(comparison: Comparison) -> None:
    tables = [ranking(comparison), left_out(comparison)]
    hidden = len(comparison.groups) - SHOWN_GROUPS
    if hidden > 0:
        title = f"{tables[0].title}; the report has {hidden} more"
        tables[0] = Table(title, tables[0].columns, tables[0].rows[:SHOWN_GROUPS])
    for table in tables + (contest_tables(comparison, comparison.contest) if comparison.contest else []):
        if table.rows:
            console.table(table.title, table.columns, table.rows)
    console.say()
    for verdict in verdicts(comparison):
        console.say(verdict, "bold")
    for warning in comparison.warnings:
        console.warn(warning)


def _verdict(comparison: Comparison, best: str, other: str, lead: Gap) -> str:
    if lead.interval is None and (lead.seeds > 1 or comparison.winner.task == "loss"):
        return (
            f"{best} leads {other} by {cell(lead.mean)}. The seed changes nothing here, so there is no interval: "
            "the lead holds for these very models and this data."
        )
    if lead.interval is None:
        return (
            f"{best} leads {other} by {cell(lead.mean)}, but one seed cannot tell that from noise. "
            "More seeds are needed."
        )
    evidence = (
        f"{cell(lead.mean)} ({_level(comparison)} interval {_span(lead.interval)}, "
        f"{lead.seeds} {'paired' if lead.paired else 'unpaired'} seeds)"
    )
    if lead.distinguishable:
        return f"{best} is better than {other} by {evidence}."
    advice = (
        f"More seeds are needed: about {lead.seeds_needed} in all, if the lead is real."
        if lead.seeds_needed
        else f"More seeds may not help: a lead like this would need over {MOST_SEEDS}."
    )
    return f"{best} is not distinguishable from {other}: it leads by {evidence}. {advice}"


def _level(comparison: Comparison) -> str:
    return f"{100 * comparison.confidence:g}%"


def _span(interval: tuple[float, float] | None) -> str | None:
    return f"{cell(interval[0])} to {cell(interval[1])}" if interval else None


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)
