"""report.html: one file that needs no network, and runs no script."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from lmexp import __version__
from lmexp.comparison import charts, findings
from lmexp.comparison.comparison import Comparison
from lmexp.comparison.findings import Table
from lmexp.comparison.paper import remove_paper, write_paper
from lmexp.runtime.files import write_text
from lmexp.tracking.commands import short_path
from lmexp.tracking.console import cell, printable

PREVIEWED_GROUPS = 4


@dataclass(frozen=True)
class Headlines:
    """What the report opens with."""

    verdicts: list[str]
    warnings: list[str]
    tables: dict[str, Table]
    charts: dict[str, Callable[[], Figure | None]]  # besides the usual ones, or in their place
    summary: str  # which runs there are, what they are judged by, and at what confidence

    @classmethod
    def of(cls, comparison: Comparison) -> "Headlines":
        tables = findings.by_key_tables(comparison, comparison.by) if comparison.by else {}
        return cls(
            findings.verdicts(comparison), comparison.warnings, tables, {}, findings.summary(comparison)
        )


def write_report(
    comparison: Comparison,
    title: str,
    folder: Path,
    headlines: Headlines | None = None,
    for_paper: bool = False,
    keys_are_tuned: bool = False,
) -> Path:
    headlines, groups = headlines or Headlines.of(comparison), comparison.groups
    finalists = [entrant.group for entrant in comparison.by.entrants] if comparison.by else groups
    drawn = finalists[: charts.MOST_LINES]
    drawings: dict[str, Callable[[], Figure | None]] = {
        "curves": partial(charts.loss_curves, drawn, comparison.curve),
        "keys": partial(charts.against_keys, comparison),
        "heat_map": partial(charts.heat_map, comparison),
        "domains": partial(charts.domain_losses, drawn),
        "layers": partial(charts.layers, drawn[:PREVIEWED_GROUPS]),
        "speed": partial(charts.speed_and_memory, drawn),
        "size": partial(charts.quality_against_size, groups),
    }
    facts = {
        "ranking": findings.ranking(comparison),
        "resources": findings.resources(groups),
        "settings": len(groups),
        "drawn": len(drawn),
        "keys_are_tuned": keys_are_tuned,
        "winner": short_path(comparison.winner.folder) if comparison.winner else None,
        "left_out": findings.left_out(comparison),
        "previews": [(g.label, rows) for g in drawn[:PREVIEWED_GROUPS] if (rows := g.runs[0].previews())],
    }
    return write_page(title, folder, replace(headlines, charts=drawings | headlines.charts), for_paper, facts)


def write_page(
    title: str, folder: Path, headlines: Headlines, for_paper: bool, facts: dict[str, Any]
) -> Path:
    """`facts` are the template's variables. A section whose variable is missing is left out."""
    with chart_style():
        figures = {name: figure for name, draw in headlines.charts.items() if (figure := draw())}
        images = {name: _image(figure) for name, figure in figures.items()}
        with matplotlib.rc_context(charts.FOR_A_PHONE):
            narrow = {name: _image(figure) for name in figures if (figure := headlines.charts[name]())}
        if for_paper:
            tables = {name: facts[name] for name in ("ranking", "resources") if name in facts}
            write_paper(folder / "paper", figures, tables | headlines.tables)
        else:
            remove_paper(folder / "paper")

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"cell": cell}
    template = files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    absent = dict.fromkeys(("ranking", "left_out", "resources", "winner", "previews", "keys_are_tuned"))
    page = environment.from_string(template).render(
        absent | facts,
        title=title,
        version=__version__,
        verdicts=headlines.verdicts,
        warnings=headlines.warnings,
        tables=list(headlines.tables.values()),
        images=images,
        narrow_images=narrow,
        summary=headlines.summary,
    )
    write_text(folder / "report.html", printable(page))
    return folder / "report.html"


@contextmanager
def chart_style() -> Iterator[None]:
    with matplotlib.rc_context(charts.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # from matplotlib's font, not the browser's
        yield


def _image(figure: Figure) -> str:
    """As the source of an <img>, inside which a browser runs and fetches nothing."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
