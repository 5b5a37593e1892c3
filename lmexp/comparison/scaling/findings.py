"""A scaling outcome in sentences and tables."""

from lmexp.comparison.findings import Table, show_table
from lmexp.comparison.scaling.multipliers import LARGEST, MARGIN, Multiplier, Pair
from lmexp.comparison.scaling.outcome import Outcome, Prediction
from lmexp.tracking import console


def show(outcome: Outcome) -> None:
    for table in tables(outcome).values():
        show_table(table)
    console.say()
    for sentence in sentences(outcome):
        console.say(sentence, "bold")
    for warning in *outcome.refusals.values(), *outcome.warnings:
        console.warn(warning)


def sentences(outcome: Outcome) -> list[str]:
    of_predictions = [_prediction(each, outcome.evidence.metric) for each in outcome.predictions]
    return [*map(_verdict, outcome.pairs), *of_predictions]


def tables(outcome: Outcome) -> dict[str, Table]:
    laws = [
        [name, len(each.points), *each.law.constants().values(), f"{each.holdout.error:.1%}"]
        for name, each in outcome.estimates.items()
    ]
    multipliers = [
        [
            each.ahead,
            each.behind,
            f"{each.flops:.2e}",
            _ranged(each.multiplier, each.interval),
            _ranged(each.in_seconds, each.interval_in_seconds),
            each.outcome,
        ]
        for pair in outcome.pairs
        for each in pair.multipliers
    ]
    title = f"{outcome.evidence.metric} = E + A / parameters^alpha + B / tokens^beta"
    return {
        "laws": Table(title, ["entrant", "runs", "E", "A", "B", "alpha", "beta", "left-out error"], laws),
        "multipliers": Table(
            "The compute that the one behind needs for the same loss",
            ["ahead", "behind", "at FLOPs", "in FLOPs", "in seconds", "outcome"],
            multipliers,
        ),
    }


def _verdict(pair: Pair) -> str:
    if not pair.multipliers:
        return f"{pair.first} and {pair.second} were run at different amounts of compute, so they are not compared."
    decided = [each for each in pair.multipliers if each.outcome == "better"]
    if len({each.ahead for each in decided}) == 2:
        return f"The lead changes hands. {_lead(decided[0])}. But {_lead(decided[-1])}."
    middle = pair.multipliers[1]
    if decided:
        shown = middle if middle in decided else decided[-1]  # the middle is the surest
        if not pair.trend:
            return f"{_lead(shown)}. It is undecided whether that changes with size."
        grows = (pair.trend == "grows") == (shown.ahead == pair.first)
        return f"{_lead(shown)}, and the lead {'grows' if grows else 'shrinks'} with size."
    if all(each.outcome == "equal" for each in pair.multipliers):
        return f"{pair.first} and {pair.second} are equal, to within {MARGIN - 1:.0%} in compute."
    return (
        f"It is undecided between {middle.ahead} and {middle.behind}: the second needs "
        f"{_ranged(middle.multiplier, middle.interval)} times the compute of the first, at {middle.flops:.1e} FLOPs. "
        "To settle it, add a larger size, or hold a contest at one size."
    )


def _lead(each: Multiplier) -> str:
    low, high = map(_factor, each.interval)
    sentence = (
        f"{each.ahead} reaches {each.behind}'s loss with {_factor(each.multiplier)} times less compute "
        f"({low} to {high}) at {each.flops:.1e} FLOPs"
    )
    if each.in_seconds:
        sentence += f", which is a factor of {_ranged(each.in_seconds, each.interval_in_seconds)} in seconds"
    return sentence


def _prediction(each: Prediction, metric: str) -> str:
    low, high = each.interval
    sentence = (
        f"With {each.parameters:.3g} parameters and {each.tokens:.3g} tokens, {each.name} should reach a {metric} of "
        f"{each.loss:.3f} ({low:.3f} to {high:.3f})."
    )
    if each.actual is not None:
        return (
            f"{sentence} It reached {each.actual:.3f}, so the prediction {'held' if each.held else 'missed'}."
        )
    best = each.best_split
    return (
        f"{sentence} The best split of that compute is {best['parameters']:.3g} parameters and "
        f"{best['tokens']:.3g} tokens, for {best['loss']:.3f}."
    )


def _ranged(value: float | None, interval: tuple[float, float] | None) -> str:
    if value is None or interval is None:
        return ""
    return f"{_factor(value)} ({_factor(interval[0])} to {_factor(interval[1])})"


def _factor(value: float) -> str:
    return f"over {LARGEST}" if value > 0.99 * LARGEST else f"{value:.2f}"
