"""`task=clean`: free the space that finished runs no longer need. Models and results always stay."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import Timeout

from lmexp.comparison.saved_runs import SavedRun
from lmexp.data.store.cache import cache_folder
from lmexp.runtime.files import discard, disk_usage
from lmexp.tasks.evaluate.runs import runs_in
from lmexp.tasks.job import Job
from lmexp.tasks.task import Task
from lmexp.tracking import console, runs, sweeps
from lmexp.tracking.commands import command, short_path
from lmexp.tracking.metric import Metric

CHECKPOINTS = "checkpoints of a finished run"
STALE_JOBS = "jobs made with an earlier version of your code"
TOKEN_STORES = "cached token stores"
CACHED = {"stores": TOKEN_STORES, "archives": "unpacked archives"}


class Waste(NamedTuple):
    folder: Path
    kind: str


@dataclass(frozen=True)
class Clean(Task):
    path: str
    cache: bool
    confirm: bool

    headline = Metric("bytes", higher_is_better=True)
    needs_model = False
    keeps_record = False

    def run(self, job: Job) -> dict[str, Any]:
        sizes = {waste: size for waste in self._find() if (size := disk_usage(waste.folder))}
        if sizes:
            rows = [
                [short_path(waste.folder), waste.kind, console.size(size)] for waste, size in sizes.items()
            ]
            console.table("Can be freed", ["folder", "holds", "size"], rows)
        if self.confirm:
            sizes = {waste: size for waste, size in sizes.items() if _remove(waste)}
        folders = [str(waste.folder) for waste in sizes]
        return {"removed": self.confirm, "folders": folders, "bytes": sum(sizes.values())}

    def report(self, job: Job, result: dict[str, Any]) -> None:
        size = console.size(result["bytes"])
        if not result["folders"]:
            console.say("There is nothing to free.")
        elif self.confirm:
            console.say(f"\nFreed {size}.")
        else:
            overrides = {"task": "clean", "task.path": self.path} | (
                {"task.cache": "true"} if self.cache else {}
            )
            again = command("evaluate", overrides | {"task.confirm": "true"})
            console.say(
                "\nNothing was removed. A run without checkpoints cannot be made longer with resume=."
            )
            console.say(f"To free {size}: {again}")
        if not self.cache and (cached := disk_usage(*(cache_folder() / section for section in CACHED))):
            console.say(f"task.cache=true also takes {console.size(cached)} of {TOKEN_STORES}.")

    def _find(self) -> Iterator[Waste]:
        folders = runs_in(self.path)
        for folder in folders:
            if _is_finished(folder) and not runs.is_running(folder):
                yield Waste(folder / "checkpoints", CHECKPOINTS)
        root = Path(self.path).expanduser().absolute()
        for sweep in dict.fromkeys(folder.parent for folder in folders if folder != root):
            if (sweep / "sweep.json").exists():
                yield Waste(sweep / sweeps.STALE, STALE_JOBS)
        if self.cache:
            yield from (Waste(cache_folder() / section, kind) for section, kind in CACHED.items())


def _is_finished(folder: Path) -> bool:
    return runs.is_run(folder) and not SavedRun.read(folder).problem


def _remove(waste: Waste) -> bool:
    if waste.folder.is_symlink():  # what it leads to may not be lmexp's
        return False
    if waste.kind != CHECKPOINTS:
        shutil.rmtree(waste.folder)
        return True
    run = waste.folder.parent
    try:
        with runs.lock_of(run):
            # Again, since the run may have been extended after it was listed.
            if finished := _is_finished(run):
                discard(waste.folder)
            return finished
    except Timeout:
        return False
