"""`task=compare`: which of these runs' settings is best, and is that more than luck?"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from lmexp.checks import NonNegative, UserError, listed
from lmexp.comparison import findings
from lmexp.comparison.comparison import compare_runs
from lmexp.comparison.saved_runs import SavedRun, find_runs
from lmexp.comparison.statistics import MARGIN
from lmexp.data.mixture import build_data
from lmexp.data.readers.detect import FILE_SOURCES, detected_source
from lmexp.data.source import DataSource
from lmexp.tasks.job import Job
from lmexp.tasks.same_text import on_common_sample, on_one_file
from lmexp.tasks.task import Task
from lmexp.tracking import console
from lmexp.tracking.commands import short_path
from lmexp.tracking.metric import Metric
from lmexp.tracking.sweeps import newest_sweep


@dataclass(frozen=True)
class Compare(Task):
    runs: str | list[str] | None
    metric: str | None
    higher_is_better: bool | None
    by: str | list[str] | None
    confidence: Annotated[float, Field(ge=0.5, lt=1)]
    margin: NonNegative = MARGIN

    needs_model = False
    is_ranked = False

    def run(self, job: Job) -> dict[str, Any]:
        from lmexp.comparison.report import write_report  # matplotlib is slow to import

        places = listed(self.runs)
        if not places:
            places = [str(newest_sweep(Path("outputs")))]
            console.say(f"Comparing the newest sweep: {places[0]}")
        runs, metric = find_runs(places), self.metric
        if data := _file_to_measure_on(job, runs):
            if metric not in (None, "bits_per_byte", "loss"):
                raise UserError(
                    f"task.metric={metric} is not measured on data.path. Use bits_per_byte or loss."
                )
            runs, metric = on_one_file(runs, data, job.hardware), metric or "bits_per_byte"
        else:
            runs = on_common_sample(runs, metric, job.hardware)
        by = list(dict.fromkeys(listed(self.by)))
        comparison = compare_runs(runs, metric, by, self.confidence, self.higher_is_better, self.margin)
        if not comparison.groups:
            first = "".join(f" ({each.name}: {each.reason[:300]})" for each in comparison.left_out[:1])
            raise UserError(f"task.runs: no run there has a result to rank{first}. Name runs that finished.")

        assert comparison.metric
        job.run.headline = Metric("best_mean", comparison.metric.higher_is_better)
        job.run.start({})
        findings.show(comparison)
        ranking = findings.ranking(comparison)
        job.run.wandb.table("compare/ranking", ranking.columns, ranking.rows, None)
        names = [Path(place).absolute().name for place in places]
        title = ", ".join(names) if len(names) <= 3 else f"{len(runs)} runs"
        report = write_report(comparison, title, job.run.folder, for_paper=not comparison.obstacle)
        facts = {"report": short_path(report)}
        if comparison.winner:
            facts |= {"for a paper": f"{job.run.path}/paper", "winner": short_path(comparison.winner.folder)}
        console.facts("Result", facts)
        return comparison.result()


def _file_to_measure_on(job: Job, runs: list[SavedRun]) -> DataSource | None:
    """All of `data.path`, if that is given."""
    node = {key: value for key, value in job.config["data"].items() if value is not None}
    if not node.get("path"):
        if node.get("val_path"):
            raise UserError("To compare runs on a file, give it as data.path, and not as data.val_path.")
        return None
    if "_target_" not in node:
        node = detected_source(node)
    if node["_target_"] == FILE_SOURCES["tokens"]:
        raise UserError(
            "data.path: a token store fits one tokenizer only. Give the text, to compare runs on."
        )
    files = {Path(path).expanduser().absolute() for path in listed(node["path"])}
    for run in runs:
        if files & set(map(Path, listed(run.values.get("data.path")))) and "step" in run.result:
            console.warn(
                f"{short_path(run.folder)} was trained on this very file, so its loss is too hopeful."
            )
    whole = {} if node.get("val_path") else {"val_fraction": 1.0}
    return build_data(whole | node)
