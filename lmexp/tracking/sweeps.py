"""A sweep's folder: which keys it sweeps, and which of its runs already holds a job's experiment."""

import itertools
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lmexp.checks import UserError
from lmexp.runtime.files import check_format, digest, read_json, rename, write_json, write_text
from lmexp.tracking import runs
from lmexp.tracking.inputs import Inputs, differences
from lmexp.tracking.keys import matches, override_key

FORMAT_VERSION = 1
REFUSALS = ".refusals"  # of the latest launch: jobs that failed where their folder could not say so
INDEX = ".index"  # a line for each job: a digest of its experiment, and its name. Each launch makes it anew.
STALE = ".stale"  # jobs that were made with an earlier version of the user's code


def claim(sweep: Path) -> FileLock:
    """Lock the folder for one launch. Two would run the same jobs, and each would rank half of them."""
    if runs.is_run(sweep):
        raise UserError(f"hydra.sweep.dir: {sweep} is the folder of a single run. Use another folder.")
    lock = runs.lock_of(sweep)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"Another sweep is running in {sweep}. Wait for it, or use another folder.") from None
    return lock


def begin(sweep: Path, swept: Sequence[str]) -> None:
    sweep.mkdir(parents=True, exist_ok=True)
    add_swept_keys(sweep, swept)
    shutil.rmtree(sweep / REFUSALS, ignore_errors=True)
    _index_jobs(sweep)


def add_swept_keys(sweep: Path, swept: Sequence[str]) -> None:
    """Write sweep.json, which is how jobs in other processes know what varies. Its keys only grow."""
    keys = list(dict.fromkeys([*swept_keys(sweep), *swept]))
    write_json(sweep / "sweep.json", {"format_version": FORMAT_VERSION, "swept": keys})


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


def folder_for(job: Path, inputs: Inputs) -> Path:
    """`job`, unless its sweep has this experiment under another name, as lr=1 has that of lr=1,seed=0."""
    if runs.is_run(job):
        return job
    if found := find_job(job.parent, inputs):
        (job / "result.json").unlink(missing_ok=True)  # of an attempt that failed before it began
        return found
    with (job.parent / INDEX).open("a", encoding="utf-8") as index:
        index.write(f"{_index_key(inputs)} {job.name}\n")
    return job


def find_job(sweep: Path, inputs: Inputs) -> Path | None:
    """The run with these settings. Only those that the index lists for them are opened."""
    # Locations must be equal, since their content is not known yet. So must swept keys, because a sweep over
    # the hardware wants each of its jobs run.
    swept = tuple(swept_keys(sweep))
    exact = [
        key
        for key in inputs.values
        if inputs.roles.is_location(key) or (inputs.roles.is_runtime(key) and matches(key, swept))
    ]
    index = (sweep / INDEX).read_text(encoding="utf-8") if (sweep / INDEX).exists() else ""
    for name in sorted(set(re.findall(f"^{_index_key(inputs)} (.+)$", index, re.MULTILINE))):
        with suppress(UserError):  # a damaged neighbour is not this job's concern
            saved = runs.read_inputs(sweep / name)
            kinds = {each.kind for each in differences(saved, inputs)}
            is_finished = runs.read_result(sweep / name).get("status") == "finished"
            if "setting" in kinds or ("rounding" in kinds and is_finished):
                continue
            if all(saved.values.get(key) == inputs.values[key] for key in exact):
                return sweep / name
    return None


def _index_jobs(sweep: Path) -> None:
    lines = []
    for record in sweep.glob("*/run.json"):
        with suppress(UserError):
            lines.append(f"{_index_key(runs.read_inputs(record.parent))} {record.parent.name}\n")
    write_text(sweep / INDEX, "".join(lines))


def _index_key(inputs: Inputs) -> str:
    def plain(value: Any) -> Any:
        """lr=1 and lr=1.0 are one setting."""
        if isinstance(value, list):
            return list(map(plain, value))
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return digest({key: plain(value) for key, value in inputs.settings().items()})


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
