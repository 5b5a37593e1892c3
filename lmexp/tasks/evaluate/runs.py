"""`task=runs`: what is in outputs/."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from lmexp.checks import UserError
from lmexp.comparison.comparison import compare_runs
from lmexp.comparison.saved_runs import SavedRun, run_folders
from lmexp.data.examples import shortened
from lmexp.runtime.files import disk_usage
from lmexp.tasks.job import Job
from lmexp.tasks.task import Task
from lmexp.tracking import console, runs
from lmexp.tracking.commands import short_path
from lmexp.tracking.metric import Metric

MOST_VALUES = 4  # of a swept key, that are spelled out
LONGEST_WORD = 60
Row = dict[str, Any]


@dataclass(frozen=True)
class Runs(Task):
    path: str

    headline = Metric("bytes", higher_is_better=False)
    needs_model = False
    keeps_record = False

    def run(self, job: Job) -> dict[str, Any]:
        rows = [_describe(SavedRun.read(folder)) for folder in sorted(runs_in(self.path), key=_started)]
        return {"runs": rows, "bytes": sum(row["bytes"] for row in rows)}

    def report(self, job: Job, result: dict[str, Any]) -> None:
        if not result["runs"]:
            console.say(f"{self.path} holds no run.")
            return
        # A sweep is one line, unless it is the folder that was asked for.
        root, entries = Path(self.path).expanduser().absolute(), defaultdict(list)
        for row in result["runs"]:
            is_in_sweep = row["sweep"] and Path(row["sweep"]) != root
            entries[Path(row["sweep"] if is_in_sweep else row["folder"])].append(row)
        settings = [_settings(rows) for rows in entries.values()]
        common = [word for word in settings[0] if len(settings) > 1 and all(word in own for own in settings)]

        lines = []
        for (folder, rows), words in zip(entries.items(), settings, strict=True):
            tasks = ", ".join(dict.fromkeys(row["task"] for row in rows if row["task"]))
            differing = " ".join(word for word in words if word not in common)
            size = console.size(sum(row["bytes"] for row in rows))
            date = rows[0]["date"][:16].replace("T", " ")
            lines.append([short_path(folder), date, tasks or None, differing, *_outcome(folder, rows), size])
        title = f"{len(result['runs'])} run(s), {console.size(result['bytes'])}, the newest last"
        console.table(title, ["run", "started", "task", "settings", "state", "headline", "size"], lines)
        if common:
            console.say(f"\nAll have {' '.join(common)}")


def runs_in(path: str) -> list[Path]:
    folder = Path(path).expanduser().absolute()
    if not folder.is_dir():
        raise UserError(f"task.path: there is no folder {path}. Give a run, a sweep, or a folder of them.")
    return list(run_folders(folder))


def _started(folder: Path) -> float:
    """A run writes its config when it starts or continues."""
    config = folder / "config.yaml"
    return (config if config.exists() else folder).stat().st_mtime


def _describe(run: SavedRun) -> Row:
    headline = run.headline.name if run.headline else None
    is_in_sweep = (run.folder.parent / "sweep.json").exists()
    return {
        "folder": str(run.folder),
        "task": run.task if run.result or run.config else None,
        "state": _state(run),
        "headline": headline,
        "value": run.numbers.get(str(headline)),
        "bytes": disk_usage(run.folder),
        "date": datetime.fromtimestamp(_started(run.folder)).isoformat(timespec="seconds"),
        "settings": {key: word.partition("=")[2] for key, word in run.typed.items() if key != "task"},
        "sweep": str(run.folder.parent) if is_in_sweep else None,
    }


def _state(run: SavedRun) -> str:
    if runs.is_running(run.folder):
        return "running"
    if run.problem and run.problem.startswith("unreadable"):
        return "unreadable"
    return run.result.get("status", "killed")


def _settings(rows: list[Row]) -> list[str]:
    """What was typed for one run, or for a sweep, with each key's values."""
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        for key, value in row["settings"].items():
            values[key][value] = None
    words = [
        f"{key}={','.join(own)}" if len(own) <= MOST_VALUES else f"{key}=({len(own)} values)"
        for key, own in values.items()
    ]
    return [shortened(word, LONGEST_WORD) for word in words]


def _outcome(folder: Path, rows: list[Row]) -> tuple[str, str | None]:
    """The state and the headline. A sweep's is the mean of its best setting, if its runs can be compared."""
    if Path(rows[0]["folder"]) == folder:
        [row] = rows
        return row["state"], None if row[
            "value"
        ] is None else f"{row['headline']} {console.cell(row['value'])}"
    states = ", ".join(f"{count} {state}" for state, count in Counter(row["state"] for row in rows).items())
    try:
        comparison = compare_runs([SavedRun.read(Path(row["folder"])) for row in rows])
    except UserError:  # such as runs of several tasks
        return states, None
    if not (comparison.winner and comparison.metric):
        return states, None
    return states, f"{comparison.metric.name} {console.cell(comparison.groups[0].mean)} at best"
