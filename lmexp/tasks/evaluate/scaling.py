"""`task=scaling`: what do these runs say of a larger one, and what does each entrant save in compute?"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, with_config

from lmexp.checks import UserError, listed, suggestion
from lmexp.comparison.saved_runs import SavedRun, find_runs
from lmexp.comparison.scaling import findings
from lmexp.comparison.scaling.estimate import Point
from lmexp.comparison.scaling.outcome import FORMAT_VERSION, PREDICTED, Outcome
from lmexp.comparison.scaling.points import Evidence, entrant_keys, entrant_of, gather
from lmexp.data.readers.run_table import read_run_table
from lmexp.runtime.files import check_format, read_json
from lmexp.tasks.job import Job
from lmexp.tasks.same_text import on_common_sample
from lmexp.tasks.task import Task
from lmexp.tracking import console
from lmexp.tracking.commands import short_path
from lmexp.tracking.run import Tracker
from lmexp.tracking.sweeps import newest_sweep

Size = Annotated[float, Field(ge=1000, le=1e20)]


@with_config(ConfigDict(extra="forbid", coerce_numbers_to_str=True))
@dataclass(frozen=True)
class Wanted:
    parameters: Size
    tokens: Size
    name: str | None = None


@dataclass(frozen=True)
class Scaling(Task):
    runs: str | list[str] | None
    predict: list[Wanted]
    by: str | list[str] | None

    needs_model = False
    is_ranked = False

    def run(self, job: Job) -> dict[str, Any]:
        places = [Path(place).expanduser() for place in listed(self.runs)] or [newest_sweep(Path("outputs"))]
        if any(place.is_file() for place in places):
            outcome = Outcome.of(self._from_tables(places))
        else:
            outcome = self._of_runs(places, job)
        if not outcome.estimates:
            raise UserError(
                " ".join(outcome.refusals.values()) or "task.runs: no run there trained to its end."
            )
        for wanted in self.predict:
            if wanted.name and wanted.name not in outcome.estimates:
                close = suggestion(wanted.name, list(outcome.estimates))
                raise UserError(
                    outcome.refusals.get(wanted.name) or f"task.predict: no entrant is {wanted.name}.{close}"
                )
            for name in [wanted.name] if wanted.name else outcome.estimates:
                outcome.predict(name, wanted.parameters, wanted.tokens)

        job.run.start_afresh({})
        report = present(
            outcome, ", ".join(place.absolute().name for place in places), job.run.folder, job.run.wandb
        )
        console.facts("Result", {"report": short_path(report), "for a paper": f"{job.run.path}/paper"})
        return outcome.result()

    def _from_tables(self, files: list[Path]) -> Evidence:
        if self.by:
            raise UserError(
                "task.by is for run folders. In a table, the column name tells the entrants apart."
            )
        points = defaultdict(list)
        for file in files:
            if not file.is_file():
                raise UserError(f"task.runs: {file} is no file. Give either tables or folders of runs.")
            for number, row in enumerate(read_run_table(file)):
                # Lengths of one size and seed may be branches of one run. Taking them so only widens the intervals.
                run = (row.parameters, row.seed) if row.seed else (file, number)
                flops = 6 * row.parameters * row.tokens
                points[row.name].append(Point(row.parameters, row.tokens, row.loss, run, flops))
        return Evidence(dict(points))

    def _of_runs(self, places: list[Path], job: Job) -> Outcome:
        runs = on_common_sample(find_runs(list(map(str, places))), None, job.hardware)
        fitted = [run for run in runs if run.folder.parent.name != PREDICTED]
        keys = listed(self.by) or _keys_of_ladder(places[0]) or entrant_keys(fitted)
        for key in keys:
            if not any(key in run.values for run in fitted):
                raise UserError(f"task.by: the runs have no key {key}.")
        outcome = Outcome.of(gather(fitted, keys))
        for run in runs:
            if run not in fitted:
                _check_prediction(outcome, run, entrant_of(run, keys))
        return outcome


def present(outcome: Outcome, title: str, folder: Path, wandb: Tracker) -> Path:
    """In the terminal, the report, paper/ and wandb. Gives the report."""
    from lmexp.comparison.scaling.report import pictures, write_scaling_report  # matplotlib is slow to import

    findings.show(outcome)
    report = write_scaling_report(outcome, title, folder)
    for name, table in findings.tables(outcome).items():
        wandb.table(f"scaling/{name}", table.columns, table.rows, None)
    for name, png in pictures(outcome).items():
        wandb.image(f"scaling/{name}_chart", png)
    return report


def _keys_of_ladder(folder: Path) -> list[str]:
    if not (folder / "scaling.json").is_file():
        return []
    saved = read_json(folder / "scaling.json")
    check_format(folder / "scaling.json", saved.get("format_version"), FORMAT_VERSION)
    return saved.get("by", [])


def _check_prediction(outcome: Outcome, run: SavedRun, name: str) -> None:
    if name in outcome.estimates and not run.problem and outcome.evidence.metric in run.numbers:
        prediction = outcome.predict(name, run.numbers["parameters"], run.numbers["tokens"])
        prediction.actual = run.numbers[outcome.evidence.metric]
