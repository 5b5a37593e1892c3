"""report.html: one file that needs no network, and runs no script."""

import base64
import io
import warnings
from importlib.resources import files
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from lmexp import __version__
from lmexp.comparison import charts, findings
from lmexp.comparison.comparison import Comparison
from lmexp.runtime.files import write_text
from lmexp.tracking.commands import short_path
from lmexp.tracking.console import cell, printable

PREVIEWED_GROUPS = 4


def write_report(comparison: Comparison, title: str, folder: Path) -> Path:
    contest, groups = comparison.contest, comparison.groups
    drawn = ([entrant.group for entrant in contest.entrants] if contest else groups)[: charts.MOST_LINES]
    with matplotlib.rc_context(charts.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # from matplotlib's font, not the browser's
        figures = {
            "curves": charts.loss_curves(drawn, comparison.curve),
            "keys": charts.against_keys(comparison),
            "heat_map": charts.heat_map(comparison),
            "domains": charts.domain_losses(drawn),
            "speed": charts.speed_and_memory(drawn),
            "size": charts.quality_against_size(groups),
        }
        images = {name: _image(figure) for name, figure in figures.items() if figure}

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"cell": cell}
    page = environment.from_string(
        files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    ).render(
        title=title,
        version=__version__,
        runs=sum(len(group.runs) for group in groups),
        settings=len(groups),
        drawn=len(drawn),
        winner=short_path(comparison.winner.folder) if groups else None,
        verdicts=findings.verdicts(comparison),
        warnings=comparison.warnings,
        contest=findings.contest_tables(comparison, contest) if contest else [],
        ranking=findings.ranking(comparison),
        left_out=findings.left_out(comparison),
        resources=findings.resources(groups),
        images=images,
        previews=[(g.label, rows) for g in drawn[:PREVIEWED_GROUPS] if (rows := g.runs[0].previews())],
    )
    write_text(folder / "report.html", printable(page))
    return folder / "report.html"


def _image(figure: Figure) -> str:
    """As the source of an <img>, inside which a browser runs and fetches nothing."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
