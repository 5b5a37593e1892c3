"""Runs of a sweep that differ only in length are the same up to the shorter one's decay, and can share those steps."""

from contextlib import suppress
from pathlib import Path

from lmexp.checks import UserError
from lmexp.tracking import runs, sweeps
from lmexp.tracking.inputs import differences
from lmexp.tracking.keys import LENGTH_KEYS, matches
from lmexp.tracking.run import Run


def other_lengths(run: Run) -> list[Path]:
    """The finished jobs of the run's sweep that have checkpoints, and all its inputs but its length."""
    found, values = [], run.inputs.values
    # A sweep over the hardware wants each of its jobs run.
    swept = tuple(sweeps.swept_keys(run.folder.parent))
    exact = [key for key in values if run.inputs.roles.is_runtime(key) and matches(key, swept)]
    for folder in sorted(run.folder.parent.iterdir()):
        if folder == run.folder or not runs.checkpoints(folder):
            continue
        with suppress(UserError):  # a damaged neighbour is not this job's concern
            saved = runs.read_inputs(folder)
            is_same = all(each.name in LENGTH_KEYS for each in differences(saved, run.inputs))
            is_finished = runs.read_result(folder).get("status") == "finished"
            if is_same and is_finished and all(saved.values.get(key) == values[key] for key in exact):
                found.append(folder)
    return found
