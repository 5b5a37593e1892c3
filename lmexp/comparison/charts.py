"""The report's charts. Each is a matplotlib figure, or None where the runs have nothing to draw."""

import math
import textwrap
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import numpy as np
from matplotlib import colormaps, rcParams
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from lmexp.comparison.comparison import Comparison
from lmexp.comparison.contest.outcome import Stage, at
from lmexp.comparison.groups import Group, spelled
from lmexp.comparison.saved_runs import is_number
from lmexp.tracking.console import cell, printable

T = TypeVar("T")
STYLE: Any = {
    "svg.fonttype": "none",  # the browser draws the text, in whatever script it is
    "text.parse_math": False,  # a $ in a user's value is a $
    "pdf.fonttype": 42,  # TrueType, as publishers want it
    "svg.hashsalt": "lmexp",  # the same figure gives the same file
    "figure.figsize": (11, 4),  # only the width counts
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}
FOR_A_PHONE: Any = {"figure.figsize": (4, 4)}
OUTCOME_COLOURS = {"better": "C0", "equal": "C2", "undecided": "C1"}
MOST_LINES = 8
MOST_DOMAINS = 16
LOG_RANGE = 8  # values that span this factor get a logarithmic axis


def loss_curves(groups: Sequence[Group], curve: str) -> Figure | None:
    """The mean over seeds, in a band from the lowest seed to the highest."""
    panels = [("tokens", curve), ("seconds", curve), ("tokens", "train_loss")]
    if curve == "val_reward":  # its loss tells nothing, and seeds train on different numbers of tokens
        panels = [("step", curve), ("seconds", curve), ("step", "train_reward")]
    panels = [(x, y) for x, y in panels if any(run.curve(x, y) for group in groups for run in group.runs)]
    if not panels:
        return None
    figure, axes = new_figure(len(panels), _by_width(3.3, 2.4) + 0.1 * len(groups))
    lines = {}
    for ax, (x, y) in zip(axes, panels, strict=True):
        later = []
        for index, group in enumerate(groups):
            if curves := [np.array(points).T for run in group.runs if (points := run.curve(x, y))]:
                # Seeds log at the same steps, though not after the same seconds.
                shortest = min(points.shape[1] for points in curves)
                xs, ys = np.stack([points[:, :shortest] for points in curves], axis=1)
                (lines[group.label],) = ax.plot(xs.mean(0), ys.mean(0), color=f"C{index}", linewidth=1.3)
                ax.fill_between(xs.mean(0), ys.min(0), ys.max(0), color=f"C{index}", alpha=0.2, linewidth=0)
                later += list(ys[:, max(shortest // 10, min(shortest - 1, 1)) :].ravel())
        # The first fall is the steepest, and would flatten all that follows.
        if margin := 0.05 * (max(later) - min(later)):
            ax.set_ylim(min(later) - margin, max(later) + margin)
        ax.set(xlabel=f"{x} of training", title=y)
        ax.locator_params("x", nbins=4)
        ax.xaxis.set_major_formatter(lambda value, _: _short(value))
    legend_below(figure, lines)
    return figure


def against_keys(comparison: Comparison, tuned: Collection[str] | None = None) -> Figure | None:
    """For each value of a key, the best of the other numbers, with a line for each kind of setting.

    In a contest only the `tuned` keys get a panel, and each entrant gets a line.
    """
    varied = [key for key in comparison.varied if len(_values(comparison.groups, key)) > 1]
    if tuned is None:
        keys = varied
        kinds = [key for key in varied if not _is_numeric(comparison.groups, key)]
    else:
        keys = [key for key in varied if key in tuned]
        kinds = [key for key in varied if key not in tuned]
    if not keys or not comparison.metric:
        return None
    figure, axes = new_figure(len(keys), 3.2)
    for ax, key in zip(axes, keys, strict=True):
        values, numeric = _values(comparison.groups, key), key not in kinds
        series: dict[str, dict[int, Group]] = {}
        for group in comparison.groups:  # best first
            if key in group.settings:
                name = " ".join(spelled(group.settings.get(kind, "-")) for kind in kinds if kind != key)
                series.setdefault(name, {}).setdefault(values.index(group.settings[key]), group)
        lines = {}
        for index, (name, best) in enumerate(list(series.items())[:MOST_LINES]):
            places, groups = zip(*sorted(best.items()), strict=True)
            xs = [values[place] if numeric else place for place in places]
            style = "o-" if numeric else "o:"
            (lines[name],) = ax.plot(xs, [g.mean for g in groups], style, color=f"C{index}", markersize=4)
            ax.vlines(xs, [min(g.scores) for g in groups], [max(g.scores) for g in groups], f"C{index}")
        if numeric and values[0] > 0 and values[-1] >= LOG_RANGE * values[0]:
            ax.set_xscale("log")
            ax.minorticks_off()
        ticks = range(0, len(values), 1 + (len(values) - 1) // 6 if numeric else 1)
        ax.set_xticks(
            [values[i] if numeric else i for i in ticks], [label_text(values[i], 16) for i in ticks]
        )
        ax.set(xlabel=label_text(key), ylabel=label_text(comparison.metric.name))
        ax.margins(x=0.06 if numeric else 0.3)
        ax.yaxis.set_major_formatter("{x:,.5g}")
        if len(lines) > 1:
            ax.legend(lines.values(), map(label_text, lines), fontsize=8)
    return figure


def heat_map(comparison: Comparison) -> Figure | None:
    """Of the two keys with the most values, numbers first. A cell has the best of all other settings."""
    groups, metric = comparison.groups, comparison.metric
    keys = [key for key in comparison.varied if len(_values(groups, key)) > 1]
    if len(keys) < 2 or not metric:
        return None
    keys.sort(key=lambda key: (not _is_numeric(groups, key), -len(_values(groups, key))))
    across, down = keys[:2]
    columns, rows = _values(groups, across), _values(groups, down)
    grid = np.full((len(rows), len(columns)), np.nan)
    for group in reversed(groups):
        if across in group.settings and down in group.settings:
            grid[rows.index(group.settings[down]), columns.index(group.settings[across])] = group.mean
    figure, (ax,) = new_figure(1, 1.3 + 0.4 * len(rows))
    colours = colormaps["viridis" if metric.higher_is_better else "viridis_r"]
    mesh = ax.pcolormesh(np.ma.masked_invalid(grid), cmap=colours, edgecolors="white", linewidth=1)
    for (row, column), value in np.ndenumerate(grid):
        if len(columns) <= _by_width(14, 5) and not np.isnan(value):  # more columns leave no room for numbers
            ink = "black" if colours(mesh.norm(value))[1] > 0.6 else "white"
            ax.text(column + 0.5, row + 0.5, cell(float(value)), ha="center", va="center", color=ink)
    ax.set_xticks(np.arange(len(columns)) + 0.5, [label_text(value, 16) for value in columns])
    ax.set_yticks(np.arange(len(rows)) + 0.5, [label_text(value, _by_width(40, 14)) for value in rows])
    ax.set(
        xlabel=label_text(across),
        ylabel=label_text(down),
        title=label_text(f"{metric.name}; brighter is better", _by_width(80, 30)),
    )
    ax.grid(False)
    return figure


def domain_losses(groups: Sequence[Group]) -> Figure | None:
    keys = sorted(
        {key for group in groups for key in group.runs[0].numbers if key.startswith("domain_loss.")}
    )
    if len(keys) < 2:
        return None
    # Where there are too many, those on which the settings differ most.
    losses = np.array([[group.average(key) for key in keys] for group in groups], dtype=float)
    shown = np.sort(np.argsort(np.nanmin(losses, 0) - np.nanmax(losses, 0), kind="stable")[:MOST_DOMAINS])
    figure, (ax,) = new_figure(1, 1.2 + 0.3 * len(shown) + 0.1 * len(groups))
    lines = {}
    for index, (group, row) in enumerate(zip(groups, losses, strict=True)):
        (lines[group.label],) = ax.plot(row[shown], range(len(shown)), "o", color=f"C{index}", alpha=0.8)
    names = [keys[index].partition(".")[2] for index in shown]
    ax.set_yticks(range(len(shown)), [label_text(name, _by_width(40, 24)) for name in names])
    ax.set(xlabel="validation loss", ylim=(len(shown) - 0.5, -0.5))
    legend_below(figure, lines)
    return figure


def layers(groups: Sequence[Group]) -> Figure | None:
    """What diagnostics=true logged. The settings share each axis, so that they can be compared."""
    logged = {group.label: [row for row in group.runs[0].history if "layers" in row] for group in groups}
    logged = {label: rows for label, rows in logged.items() if rows}
    if not logged:
        return None
    names = list(next(iter(logged.values()))[0]["layers"][0])
    figure, panels = new_figure(len(logged) * len(names), 2.1, columns=_by_width(len(names), 1))
    grid = np.reshape(np.array(panels), (len(logged), len(names)))
    for axes, (label, rows) in zip(grid, logged.items(), strict=True):
        for ax, first, name in zip(axes, grid[0], names, strict=True):
            ax.sharey(first)
            values = np.array([[block[name] for block in row["layers"]] for row in rows], dtype=float)
            ax.set_prop_cycle(color=colormaps["viridis"](np.linspace(0, 0.85, values.shape[1])))
            ax.plot([row["step"] for row in rows], values, linewidth=1)
            ax.set(title=name, xlabel="step")
            if (values > 0).any():
                ax.set_yscale("log")
                # matplotlib's own labels are formulas, which STYLE would leave as their source.
                ax.yaxis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter())
        for ax in _by_width(axes[:1], axes):
            ax.set_ylabel(label_text(label, 24))
    return figure


def speed_and_memory(groups: Sequence[Group]) -> Figure | None:
    panels = {"tokens_per_second": ("tokens/s", 1), "peak_memory_bytes": ("peak memory, MB", 1e6)}
    panels = {key: unit for key, unit in panels.items() if any(group.average(key) for group in groups)}
    if not panels:
        return None
    figure, axes = new_figure(len(panels), 0.8 + _by_width(0.3, 0.45) * len(groups))
    places = range(len(groups))
    for ax, (key, (name, scale)) in zip(axes, panels.items(), strict=True):
        widths = [(group.average(key) or 0) / scale for group in groups]
        ax.barh(places, widths, color=[f"C{i}" for i in places])
        labels = [label_text(group.label, _by_width(56, 24)) for group in groups]
        ax.set_yticks(places, labels if ax.get_subplotspec().is_first_col() else [""] * len(groups))
        ax.set(xlabel=name, ylim=(len(groups) - 0.5, -0.5))
    return figure


def quality_against_size(groups: Sequence[Group]) -> Figure | None:
    points: dict[tuple[float, float], str] = {}
    for stage in ("before", "after"):
        for group in groups:
            size, perplexity = group.average(f"{stage}.bytes"), group.average(f"{stage}.perplexity")
            if size and perplexity:
                place = size / 1e6, perplexity
                label = group.label if group.settings else "quantized"
                name = "float" if stage == "before" else label
                points[place] = f"{points[place]}; {name}" if points.get(place, name) != name else name
    if not points:
        return None
    figure, (ax,) = new_figure(1, 4)
    for (size, perplexity), name in points.items():
        marker, colour = ("s", "grey") if name == "float" else ("o", "C0")
        ax.plot(size, perplexity, marker, color=colour)
        ax.annotate(
            label_text(name, _by_width(60, 20)), (size, perplexity), xytext=(6, 3), textcoords="offset points"
        )
    ax.set(xlabel="size on disk, MB", ylabel="perplexity", xlim=(0, 1.15 * max(size for size, _ in points)))
    ax.margins(y=0.15)
    ax.yaxis.set_major_formatter("{x:,.6g}")
    return figure


def leads(stages: Sequence[Stage]) -> Figure | None:
    """A contest's pairs, each with its interval."""
    rows = [(stage, verdict) for stage in stages for verdict in stage.verdicts if verdict.interval]
    if not rows:
        return None
    figure, (ax,) = new_figure(1, 0.9 + _by_width(0.27, 0.55) * len(rows))
    margin = stages[0].standing.rules.margin
    ax.axvspan(-margin, margin, color="#dddddd", linewidth=0)
    ax.axvline(0, color="grey", linewidth=0.8)
    for place, (_, verdict) in enumerate(rows):
        colour = OUTCOME_COLOURS[verdict.outcome]
        ax.plot(np.array(verdict.interval), [place, place], color=colour, linewidth=2)
        ax.plot(np.array([verdict.lead]), [place], "o", color=colour)
    names = [at(stage, f"{verdict.ahead}  over  {verdict.behind}") for stage, verdict in rows]
    ax.set_yticks(range(len(rows)), [label_text(name, _by_width(110, 22)) for name in names])
    ax.secondary_yaxis("right").set_yticks(range(len(rows)), [verdict.outcome for _, verdict in rows])
    metric = stages[0].metric
    ax.set(xlabel=label_text(f"lead in {metric.name if metric else ''}"), ylim=(len(rows) - 0.5, -0.5))
    return figure


def _by_width(on_a_screen: T, on_a_phone: T) -> T:
    is_narrow = tuple(rcParams["figure.figsize"]) == FOR_A_PHONE["figure.figsize"]
    return on_a_phone if is_narrow else on_a_screen


def new_figure(panels: int, height: float, columns: int | None = None) -> tuple[Figure, list[Any]]:
    """`height` is that of a row of panels, in inches."""
    columns = columns or min(panels, _by_width(3, 1))
    rows = math.ceil(panels / columns)
    figure = Figure((rcParams["figure.figsize"][0], height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]


def legend_below(figure: Figure, lines: dict[str, Any]) -> None:
    labels = [label_text(label, _by_width(80, 50)) for label in lines]
    figure.legend(list(lines.values()), labels, loc="outside lower center", ncols=_by_width(2, 1))


def _values(groups: Sequence[Group], key: str) -> list[Any]:
    found = {spelled(group.settings[key]): group.settings[key] for group in groups if key in group.settings}
    return sorted(found.values(), key=lambda value: (0, value) if is_number(value) else (1, spelled(value)))


def _is_numeric(groups: Sequence[Group], key: str) -> bool:
    return all(map(is_number, _values(groups, key)))


def label_text(value: Any, width: int = 40) -> str:
    return textwrap.fill(printable(spelled(value)), width, max_lines=3, placeholder="…")


def _short(number: float) -> str:
    for scale, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= scale:
            return f"{number / scale:g}{suffix}"
    return f"{number:g}"
