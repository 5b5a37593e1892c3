"""`task=runs`: what is in outputs/."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmexp.checks import UserError
from lmexp.comparison.saved_runs import SavedRun, run_folders
from lmexp.runtime.files import disk_usage
from lmexp.tasks.job import Job
from lmexp.tasks.task import Task
from lmexp.tracking import console, runs
from lmexp.tracking.commands import short_path
from lmexp.tracking.metric import Metric


@dataclass(frozen=True)
class Runs(Task):
    path: str

    headline = Metric("bytes", higher_is_better=False)
    needs_model = False
    keeps_record = False

    def run(self, job: Job) -> dict[str, Any]:
        folders = sorted(runs_in(self.path), key=lambda folder: folder.stat().st_mtime)
        rows = [_describe(SavedRun.read(folder)) for folder in folders]
        return {"runs": rows, "bytes": sum(row["bytes"] for row in rows)}

    def report(self, job: Job, result: dict[str, Any]) -> None:
        if not result["runs"]:
            console.say(f"{self.path} holds no run.")
            return
        lines = []
        for row in result["runs"]:
            folder, size = short_path(Path(row["folder"])), console.size(row["bytes"])
            headline = None if row["value"] is None else f"{row['headline']} {console.cell(row['value'])}"
            lines.append([folder, row["task"], row["state"], headline, size])
        title = f"{len(lines)} run(s), {console.size(result['bytes'])}, the newest last"
        console.table(title, ["run", "task", "state", "headline", "size"], lines)


def runs_in(path: str) -> list[Path]:
    folder = Path(path).expanduser().absolute()
    if not folder.is_dir():
        raise UserError(f"task.path: there is no folder {path}. Give a run, a sweep, or a folder of them.")
    return list(run_folders(folder))


def _describe(run: SavedRun) -> dict[str, Any]:
    headline = run.headline.name if run.headline else None
    return {
        "folder": str(run.folder),
        "task": run.task if run.result or run.config else None,
        "state": _state(run),
        "headline": headline,
        "value": run.numbers.get(str(headline)),
        "bytes": disk_usage(run.folder),
    }


def _state(run: SavedRun) -> str:
    if runs.is_running(run.folder):
        return "running"
    if run.problem and run.problem.startswith("unreadable"):
        return "unreadable"
    return run.result.get("status", "killed")
