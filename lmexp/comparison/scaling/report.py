"""report.html and paper/ for a scaling outcome."""

import io
from pathlib import Path

from lmexp.comparison.report import Headlines, chart_style, write_page
from lmexp.comparison.scaling import findings
from lmexp.comparison.scaling.charts import charts_of
from lmexp.comparison.scaling.estimate import CONFIDENCE
from lmexp.comparison.scaling.outcome import Outcome


def write_scaling_report(outcome: Outcome, title: str, folder: Path) -> Path:
    points, warnings = outcome.evidence.points, [*outcome.refusals.values(), *outcome.warnings]
    summary = (
        f"The laws are fitted to {sum(map(len, points.values()))} run(s) of {len(points)} setting(s), by "
        f"{outcome.evidence.metric} (lower is better). Each interval has {CONFIDENCE:.0%} confidence or more."
    )
    sentences, tables = findings.sentences(outcome), findings.tables(outcome)
    headlines = Headlines(sentences, warnings, tables, charts_of(outcome), summary)
    counts = {"settings": len(points), "drawn": len(points)}
    return write_page(title, folder, headlines, bool(outcome.estimates), counts)


def pictures(outcome: Outcome) -> dict[str, bytes]:
    """The charts as PNG files."""
    found = {}
    with chart_style():
        for name, draw in charts_of(outcome).items():
            if figure := draw():
                file = io.BytesIO()
                figure.savefig(file, format="png")
                found[name] = file.getvalue()
    return found
