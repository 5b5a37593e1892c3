"""The charts of a scaling outcome."""

from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from lmexp.comparison.charts import MOST_LINES, label_text, legend_below, new_figure
from lmexp.comparison.scaling.estimate import CONFIDENCE, interval
from lmexp.comparison.scaling.outcome import Outcome


def charts_of(outcome: Outcome) -> dict[str, Callable[[], Figure | None]]:
    charts = {"scaling": loss_against_flops, "multipliers": multipliers, "best_lr": best_lr}
    return {name: partial(draw, outcome) for name, draw in charts.items()}


def loss_against_flops(outcome: Outcome) -> Figure | None:
    """The runs, each law at its best split with a band, and the predictions."""
    if not outcome.evidence.points:
        return None
    figure, (ax,) = new_figure(1, 4.5)
    lines = {}
    for index, (name, points) in enumerate(sorted(outcome.evidence.points.items())[:MOST_LINES]):
        colour, spent = f"C{index}", [point.flops for point in points]
        (lines[name],) = ax.plot(spent, [point.loss for point in points], "o", color=colour, markersize=3)
        if not (estimate := outcome.estimates.get(name)):
            continue
        for each in outcome.predictions:
            if each.name == name:
                spent.append(
                    float(np.exp(estimate.flops.log_of(np.log(each.parameters), np.log(each.tokens))))
                )
                ax.plot([spent[-1]] * 2, each.interval, "_-", color=colour)
                if each.actual is not None:
                    ax.plot(spent[-1], each.actual, "*", color=colour, markersize=9)
        flops = np.geomspace(min(spent), max(spent), 40)
        losses = np.exp(estimate.frontier(np.log(flops), estimate.flops))
        ax.plot(flops, losses[0], color=colour, linewidth=1.2)
        ax.fill_between(flops, *interval(losses, CONFIDENCE), color=colour, alpha=0.2, linewidth=0)
    ax.set(xscale="log", xlabel="FLOPs", ylabel=label_text(outcome.evidence.metric))
    ax.xaxis.set_major_formatter("{x:.0e}")
    ax.minorticks_off()
    legend_below(figure, lines)
    return figure


def multipliers(outcome: Outcome) -> Figure | None:
    pairs = [pair for pair in outcome.pairs if pair.multipliers][:MOST_LINES]
    if not pairs:
        return None
    figure, (ax,) = new_figure(1, 3.5)
    ax.axhline(1, color="grey", linewidth=0.8)
    lines, shown = {}, [1.0]
    for index, pair in enumerate(pairs):
        rows = np.array([[each.multiplier, *each.interval] for each in pair.multipliers])
        is_reversed = [each.ahead != pair.first for each in pair.multipliers]
        rows[is_reversed] = 1 / rows[is_reversed][:, [0, 2, 1]]
        flops = [each.flops for each in pair.multipliers]
        (lines[f"{pair.first} over {pair.second}"],) = ax.plot(flops, rows[:, 0], "o-", color=f"C{index}")
        ax.fill_between(flops, rows[:, 1], rows[:, 2], color=f"C{index}", alpha=0.2, linewidth=0)
        shown += rows[:, 0].tolist()
    ax.set(xscale="log", xlabel="FLOPs", ylabel="multiplier")
    ax.set_yscale("log", base=2)
    # A band can span a factor of a thousand, which would flatten the lines.
    low, high = ax.get_ylim()
    ax.set_ylim(max(low, min(shown) / 4), min(high, max(shown) * 4))
    ax.set_xticks(flops, [f"{each:.1e}" for each in flops], rotation=30)
    ax.yaxis.set_major_formatter("{x:g}")
    ax.minorticks_off()
    legend_below(figure, lines)
    return figure


def best_lr(outcome: Outcome) -> Figure | None:
    if not outcome.evidence.best_lrs:
        return None
    figure, (ax,) = new_figure(1, 3.5)
    lines = {}
    for index, (name, rates) in enumerate(sorted(outcome.evidence.best_lrs.items())[:MOST_LINES]):
        (lines[name],) = ax.plot(*zip(*rates, strict=True), "o-", color=f"C{index}")
    ax.set(xlabel="parameters", ylabel="lr")
    ax.set_xscale("log", base=2)
    ax.set_yscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.yaxis.set_major_formatter("{x:.2g}")
    legend_below(figure, lines)
    return figure
