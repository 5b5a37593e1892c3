"""A sweep's folder: which keys it sweeps, and which of its runs already holds a job's experiment."""

import itertools
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmexp.checks import UserError
from lmexp.runtime.files import check_format, read_json, rename, write_json, write_text
from lmexp.tracking import runs
from lmexp.tracking.experiment import (
    FILE_CHOICE,
    LOCATIONS,
    RUNTIME_KEYS,
    experiment_of,
    flatten,
    override_key,
)

FORMAT_VERSION = 1
REFUSALS = ".refusals"  # of the latest launch: jobs that failed where their folder could not say so
STALE = ".stale"  # jobs that were made with an earlier version of the user's code


def begin(sweep: Path, swept: Sequence[str]) -> None:
    """Write sweep.json, which is how jobs in other processes know what varies. Its keys only grow."""
    if runs.is_run(sweep):
        raise UserError(f"hydra.sweep.dir: {sweep} is the folder of a single run. Use another folder.")
    keys = list(dict.fromkeys([*swept_keys(sweep), *swept]))
    sweep.mkdir(parents=True, exist_ok=True)
    write_json(sweep / "sweep.json", {"format_version": FORMAT_VERSION, "swept": keys})
    shutil.rmtree(sweep / REFUSALS, ignore_errors=True)


def swept_keys(sweep: Path) -> list[str]:
    if not (sweep / "sweep.json").exists():
        return []
    record = read_json(sweep / "sweep.json")
    check_format(sweep, record.get("format_version"), FORMAT_VERSION)
    return record["swept"]


def newest_sweep(outputs: Path) -> Path:
    started = list(outputs.glob("*/sweep.json"))
    if not started:
        raise UserError(f"{outputs}/ holds no sweep. Name runs or sweeps with task.runs=.")
    return max(started, key=lambda file: file.stat().st_mtime).parent


def job_title(job: Path, overrides: Sequence[str]) -> str:
    """What sets a job apart from the others of its sweep."""
    swept = swept_keys(job.parent)
    return ",".join(word.lstrip("+") for word in overrides if override_key(word) in swept) or job.name


def folder_for(job: Path, config: dict[str, Any]) -> Path:
    """`job`, unless its sweep has this experiment under another name, as lr=1 has that of lr=1,seed=0."""
    if runs.is_run(job):
        return job
    experiment, values = experiment_of(config), dict(flatten(config))
    # Two files are one experiment only if their contents agree, which is not known yet. And a sweep over
    # the hardware wants each of its jobs run.
    runtime_keys = [key for key in swept_keys(job.parent) if key.split(".")[0] in RUNTIME_KEYS]
    strict = [
        key
        for key in values
        if LOCATIONS.fullmatch(key) or {key, key.split(".")[0]} & {*runtime_keys, FILE_CHOICE}
    ]
    for record in sorted(job.parent.glob("*/run.json")):
        with suppress(UserError):  # a damaged neighbour is not this job's concern
            saved = runs.read_config(record.parent)
            there = dict(flatten(saved))
            if experiment_of(saved) == experiment and all(there.get(key) == values[key] for key in strict):
                (job / "result.json").unlink(missing_ok=True)  # of an attempt that failed before it began
                return record.parent
    return job


def set_aside(job: Path) -> Path:
    """Move a job out of its sweep's sight, and keep it. Gives its new place."""
    places = (job.parent / STALE / f"{job.name}.{number}" for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.parent.mkdir(exist_ok=True)
    return rename(job, place)


def note_refusal(run: Path, error: Exception) -> None:
    """A job that an existing run refused leaves that run untouched, so its reason is kept beside it."""
    with suppress(UserError):
        if str(error) in runs.read_result(run).get("error", "\0"):
            return
    (run.parent / REFUSALS).mkdir(exist_ok=True)
    write_text(run.parent / REFUSALS / run.name, str(error))


def refusals(sweep: Path) -> dict[Path, str]:
    """The reason by the job's folder."""
    return {sweep / note.name: note.read_text("utf-8") for note in sorted(sweep.glob(f"{REFUSALS}/[!.]*"))}
