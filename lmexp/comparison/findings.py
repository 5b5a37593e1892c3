"""A comparison as tables and sentences, the same for the terminal and the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from lmexp.comparison.by_key import ByKey
from lmexp.comparison.comparison import Comparison
from lmexp.comparison.groups import Group, spelled
from lmexp.comparison.statistics import MOST_SEEDS, Gap
from lmexp.evaluation.intervals import mean_interval, spread
from lmexp.tracking import console
from lmexp.tracking.console import cell

SHOWN_GROUPS = 30  # in the terminal; the report has all
COST_COLUMNS = ("parameters", "FLOPs")


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


def ranking(comparison: Comparison) -> Table:
    groups, keys = comparison.groups, comparison.varied
    is_repeated = any(len(group.runs) > 1 for group in groups)
    columns = [*keys, "seeds", "mean"]
    if is_repeated:
        columns += ["std", f"{_level(comparison)} interval"]
    shows_costs = any(group.average("flops") for group in groups)
    if shows_costs:
        columns += COST_COLUMNS
    rows = []
    for group in groups:
        row = [*(spelled(group.settings.get(key, "-")) for key in keys), len(group.runs), group.mean]
        if is_repeated:
            row += [spread(group.scores), span(mean_interval(group.scores, comparison.confidence))]
        if shows_costs:
            row += cost_cells(group.average("parameters"), group.average("flops"))
        rows.append(row)
    if comparison.obstacle:
        return Table(f"Each setting's own {comparison.metric}, which cannot be compared", columns, rows)
    rows = [[rank, *row] for rank, row in enumerate(rows, start=1)]
    return Table(f"Ranked by {comparison.metric}", ["rank", *columns], rows)


def left_out(comparison: Comparison) -> Table:
    return Table("Not ranked", ["job", "reason"], [[each.name, each.reason] for each in comparison.left_out])


def by_key_tables(comparison: Comparison, by_key: ByKey) -> dict[str, Table]:
    entrants, by = by_key.entrants, " and ".join(by_key.keys)
    rows = [
        [
            entrant.name,
            " ".join(word for word in entrant.group.overrides if word.partition("=")[0] not in by_key.keys)
            or None,
            len(entrant.tried),
            len(entrant.group.runs),
            entrant.group.mean,
            entrant.behind.mean if entrant.behind else None,
            span(entrant.behind.interval) if entrant.behind else None,
            *cost_cells(entrant.group.average("parameters"), entrant.group.average("flops")),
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
        *COST_COLUMNS,
    ]
    tables = {"best": Table(f"Each {by} at its best", columns, rows)}
    if by_key.target is not None:
        tables["time_to_target"] = time_to_target(comparison, by_key)
    if by_key.other_defaults:
        rows = [[key, *map(spelled, values)] for key, values in by_key.other_defaults.items()]
        tables["defaults"] = Table(
            "Defaults that differ too", ["key", *(each.name for each in entrants)], rows
        )
    return tables


def cost_cells(parameters: float | None, flops: float | None) -> list[Any]:
    """A lead means less if it was bought with a larger model or more compute."""
    return [None if parameters is None else round(parameters), None if flops is None else f"{flops:.3g}"]


def time_to_target(comparison: Comparison, by_key: ByKey) -> Table:
    def timed(values: list[float], style: str) -> list[str | None]:
        interval = mean_interval(values, comparison.confidence)
        bounds = " to ".join(format(bound, style) for bound in interval) if interval else None
        return [format(fmean(values), style) if values else None, bounds]

    rows = [
        [each.name, *timed(each.tokens_to_target, ",.0f"), *timed(each.seconds_to_target, ",.1f")]
        for each in by_key.entrants
    ]
    interval = f"{_level(comparison)} interval"
    title = f"To reach a {by_key.curve} of {cell(by_key.target)}"
    return Table(title, [" and ".join(by_key.keys), "tokens", interval, "seconds", interval], rows)


def resources(groups: Sequence[Group]) -> Table:
    """Whichever of speed, memory and size the results have."""
    formats = {
        "tokens_per_second": ("tokens/s", round),
        "seconds": ("seconds", "{:,.1f}".format),
        "peak_memory_bytes": ("peak memory", console.size),
        "parameters": ("parameters", round),
        "flops": ("FLOPs", "{:.3g}".format),
        "after.tokens_per_second": ("tokens/s", "{:,.1f}".format),
        "after.bytes": ("on disk", console.size),
    }
    known: dict[str, Any] = {
        key: how for key, how in formats.items() if any(group.average(key) for group in groups)
    }
    rows = []
    for group in groups:
        averages = [(group.average(key), show) for key, (_, show) in known.items()]
        rows.append([group.label, *(show(value) if value else value for value, show in averages)])
    return Table(
        "Speed and memory", ["setting", *(name for name, _ in known.values())], rows if known else []
    )


def summary(comparison: Comparison) -> str:
    ranked = sum(len(group.runs) for group in comparison.groups)
    total = ranked + len(comparison.left_out)
    if not ranked:
        return f"None of the {total} run(s) is ranked."
    return (
        f"{ranked} of {total} run(s) are ranked, in {len(comparison.groups)} setting(s). "
        f"They are judged by {comparison.metric}, with {_level(comparison)} confidence intervals."
    )


def verdicts(comparison: Comparison) -> list[str]:
    groups, by_key = comparison.groups, comparison.by
    if not groups:
        return ["No job has a result to rank."]
    if comparison.obstacle:
        return ["These runs cannot be compared, so there is no winner."]
    if by_key:
        winner, *others = by_key.entrants
        lines = [_verdict(comparison, winner.name, each.name, each.behind) for each in others if each.behind]
        if by_key.corrected_for > 1 and any(each.behind and each.behind.interval for each in others):
            lines.append(
                f"The intervals are widened to hold for {by_key.corrected_for} comparisons at once, "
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
    if comparison.by:
        tables += by_key_tables(comparison, comparison.by).values()
    for table in tables:
        show_table(table)
    console.say()
    for verdict in verdicts(comparison):
        console.say(verdict, "bold")
    for warning in comparison.warnings:
        console.warn(warning)


def show_table(table: Table) -> None:
    if table.rows:
        console.table(table.title, table.columns, table.rows)


def _verdict(comparison: Comparison, best: str, other: str, lead: Gap) -> str:
    if lead.mean < 0:  # with different seeds for each, no setting may be ahead of all others
        return (
            f"{other} is ahead of {best} on the seeds that they share, by {cell(-lead.mean)}. "
            "Run both on the same seeds."
        )
    if lead.interval is None and (lead.seeds > 1 or comparison.groups[0].runs[0].task == "loss"):
        return (
            f"{best} leads {other} by {cell(lead.mean)}. The seed changes nothing here, so there is no interval: "
            "the lead holds for these very models and this data."
        )
    if lead.interval is None:
        return (
            f"{best} leads {other} by {cell(lead.mean)}, but one seed cannot tell that from noise. "
            "search=contest settles it."
        )
    evidence = (
        f"{cell(lead.mean)} ({_level(comparison)} interval {span(lead.interval)}, "
        f"{lead.seeds} {'paired' if lead.paired else 'unpaired'} seeds)"
    )
    if lead.distinguishable:
        return f"{best} is better than {other} by {evidence}."
    if lead.outcome(comparison.margin) == "equal":
        return f"{best} and {other} are equal within {comparison.margin:g}: they differ by {evidence}."
    # Adding seeds until a lead shows would name a false winner one time in five.
    advice = (
        f"To settle it, use search=contest, or run about {lead.seeds_needed} fresh seeds and judge those alone, once."
        if lead.seeds_needed
        else f"To settle a lead like this would take over {MOST_SEEDS} seeds, so choose by cost."
    )
    return f"It is undecided between {best} and {other}: the first leads by {evidence}. {advice}"


def _level(comparison: Comparison) -> str:
    return f"{100 * comparison.confidence:g}%"


def span(interval: tuple[float, float] | None) -> str | None:
    return f"{cell(interval[0])} to {cell(interval[1])}" if interval else None
