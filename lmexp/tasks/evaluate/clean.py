"""`task=clean`: free the space that finished runs no longer need. It deletes only files that lmexp wrote."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import Timeout

from lmexp.checks import UserError
from lmexp.comparison.saved_runs import SavedRun, run_folders
from lmexp.data.store.cache import cache_folder, entry_files
from lmexp.models.formats.adapter_base import model_fingerprint
from lmexp.models.formats.earlier import is_used
from lmexp.runtime.files import disk_usage
from lmexp.tasks.evaluate.runs import runs_in
from lmexp.tasks.job import Job
from lmexp.tasks.task import Task
from lmexp.tracking import console, runs, sweeps
from lmexp.tracking.commands import command, short_path
from lmexp.tracking.metric import Metric

CHECKPOINTS = "checkpoints of a finished run"
STALE_JOBS = "jobs made with an earlier version of your code"
TOKEN_STORES = "cached token stores"
CACHED = {"stores": TOKEN_STORES, "archives": "unpacked archives", "cleanings": "cached results of cleaning"}
# In a run's folder, besides its models and checkpoints.
RUN_FILES = (
    "run.json", "config.yaml", "result.json", "metrics.jsonl", "previews.json", "previews_before.json", ".lock",
    "reference.json", "predictions.jsonl", "benchmark_answers.jsonl", "journal/*.safetensors", "wandb/**/*",
)  # fmt: skip


class Waste(NamedTuple):
    folder: Path
    kind: str
    files: tuple[Path, ...]


@dataclass(frozen=True)
class Clean(Task):
    path: str
    cache: bool
    confirm: bool

    headline = Metric("bytes", higher_is_better=True)
    needs_model = False
    keeps_record = False

    def run(self, job: Job) -> dict[str, Any]:
        sizes = {waste: size for waste in self._find() if (size := disk_usage(*waste.files))}
        if sizes:
            rows = [[short_path(each.folder), each.kind, console.size(size)] for each, size in sizes.items()]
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
            overrides = {"task": "clean", "task.path": self.path}
            if self.cache:
                overrides["task.cache"] = "true"
            console.say(
                "\nNothing was removed. A run without checkpoints cannot be made longer with resume=."
            )
            console.say(f"To free {size}: {command('evaluate', overrides | {'task.confirm': 'true'})}")
        if not self.cache and (cached := disk_usage(*(cache_folder() / section for section in CACHED))):
            console.say(f"task.cache=true also takes {console.size(cached)} of {TOKEN_STORES}.")

    def _find(self) -> Iterator[Waste]:
        root = Path(self.path).expanduser().absolute()
        found = runs_in(self.path)
        sources = _source_fingerprints([*found, *run_folders(Path("outputs"))])
        # A link leads to a run that is listed anyway, or to one outside what was asked for.
        folders = [folder for folder in found if not _is_behind_link(folder, root)]
        for folder in folders:
            if _is_finished(folder) and not runs.is_running(folder):
                yield _waste(folder / "checkpoints", CHECKPOINTS, _checkpoint_files(folder, sources))
        for sweep in dict.fromkeys(folder.parent for folder in folders if folder != root):
            if (sweep / "sweep.json").exists():
                yield _waste(sweep / sweeps.STALE, STALE_JOBS, _stale_files(sweep, sources))
        if self.cache:
            for section, kind in CACHED.items():
                yield _waste(cache_folder() / section, kind, entry_files(section))


def _waste(folder: Path, kind: str, files: Iterator[Path]) -> Waste:
    """What a link leads to may not be lmexp's."""
    own = [file for file in files if file.is_symlink() or file.is_file()]
    return Waste(folder, kind, tuple(file for file in own if not _is_behind_link(file.parent, folder.parent)))


def _is_behind_link(path: Path, root: Path) -> bool:
    return path.resolve() != root.resolve() / path.relative_to(root)


def _is_finished(folder: Path) -> bool:
    return runs.is_run(folder) and not SavedRun.read(folder).problem


def _checkpoint_files(run: Path, sources: set[str]) -> Iterator[Path]:
    for checkpoint in runs.checkpoints(run).values():
        for pattern in runs.CHECKPOINT_FILES:
            yield from checkpoint.glob(pattern)
        if not _is_needed(checkpoint / "best", sources):
            yield from _model_files(checkpoint / "best")


def _stale_files(sweep: Path, sources: set[str]) -> Iterator[Path]:
    for job in sorted(sweep.glob(f"{sweeps.STALE}/*")):
        yield from _checkpoint_files(job, sources)
        models = [file.parent for file in job.glob("*/lmexp.json")]
        if any(_is_needed(model, sources) for model in models):
            console.say(f"{short_path(job)} stays, since something was trained from its model.")
            continue
        for model in models:
            yield from _model_files(model)
        for pattern in RUN_FILES:
            yield from job.glob(pattern)


def _model_files(model: Path) -> list[Path]:
    return [file for file in model.glob("*") if runs.is_model_file(file.name)]


def _source_fingerprints(folders: list[Path]) -> set[str]:
    """Of all that these runs read. Trainings of earlier releases, or of another user, left no mark in the cache."""
    return {value for folder in folders for value in SavedRun.read(folder).inputs.fingerprints.values()}


def _is_needed(model: Path, sources: set[str]) -> bool:
    with suppress(UserError, OSError):  # a damaged model is of no use to anyone
        return is_used(model) or model_fingerprint(model) in sources
    return False


def _remove(waste: Waste) -> bool:
    """Gives false for a run that has been extended since it was listed."""
    run = waste.folder.parent
    try:
        with runs.lock_of(run) if waste.kind == CHECKPOINTS else nullcontext():
            if waste.kind == CHECKPOINTS and not _is_finished(run):
                return False
            for file in waste.files:
                file.unlink(missing_ok=True)
    except Timeout:
        return False
    for folder in [*sorted(waste.folder.rglob("*"), reverse=True), waste.folder]:
        with suppress(OSError):
            folder.rmdir()  # only an empty one
    return True
