"""A sweep's folder: which keys it sweeps, and which of its runs already holds a job's experiment."""

import itertools
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmexp.checks import UserError
from lmexp.runtime.files import check_format, digest, read_json, rename, write_json, write_text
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
INDEX = ".index"  # a line for each job: a digest of its experiment, and its name. Each launch makes it anew.
STALE = ".stale"  # jobs that were made with an earlier version of the user's code


def begin(sweep: Path, swept: Sequence[str]) -> None:
    """Write sweep.json, which is how jobs in other processes know what varies. Its keys only grow."""
    if runs.is_run(sweep):
        raise UserError(f"hydra.sweep.dir: {sweep} is the folder of a single run. Use another folder.")
    keys = list(dict.fromkeys([*swept_keys(sweep), *swept]))
    sweep.mkdir(parents=True, exist_ok=True)
    write_json(sweep / "sweep.json", {"format_version": FORMAT_VERSION, "swept": keys})
    shutil.rmtree(sweep / REFUSALS, ignore_errors=True)
    _index_jobs(sweep)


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
    if found := find_job(job.parent, config):
        (job / "result.json").unlink(missing_ok=True)  # of an attempt that failed before it began
        return found
    with (job.parent / INDEX).open("a", encoding="utf-8") as index:
        index.write(_index_line(job, config))
    return job


def find_job(sweep: Path, config: dict[str, Any]) -> Path | None:
    """The run that holds this experiment. Only those that the index lists for it are opened."""
    values, key = dict(flatten(config)), _index_key(config)
    # Two files are one experiment only if their contents agree, which is not known yet. And a sweep over
    # the hardware wants each of its jobs run.
    apart = {FILE_CHOICE, *(name for name in swept_keys(sweep) if name.split(".")[0] in RUNTIME_KEYS)}
    strict = [name for name in values if LOCATIONS.fullmatch(name) or {name, name.split(".")[0]} & apart]
    listed = (sweep / INDEX).read_text(encoding="utf-8") if (sweep / INDEX).exists() else ""
    for name in sorted(set(re.findall(f"^{key} (.+)$", listed, re.MULTILINE))):
        with suppress(UserError):  # a damaged neighbour is not this job's concern
            saved = runs.read_config(sweep / name)
            there = dict(flatten(saved))
            is_same = _index_key(saved) == key and all(there.get(name) == values[name] for name in strict)
            if is_same and runs.is_run(sweep / name):
                return sweep / name
    return None


def _index_jobs(sweep: Path) -> None:
    lines = []
    for record in sweep.glob("*/run.json"):
        with suppress(UserError):
            lines.append(_index_line(record.parent, runs.read_config(record.parent)))
    write_text(sweep / INDEX, "".join(lines))


def _index_line(job: Path, config: dict[str, Any]) -> str:
    return f"{_index_key(config)} {job.name}\n"


def _index_key(config: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return digest({key: plain(value) for key, value in experiment_of(config).items()})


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
