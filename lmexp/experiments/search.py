"""The contract of a `search=`: from the results so far, the next runs, and in the end a conclusion."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from typing import Any, ClassVar

from lmexp.checks import UserError
from lmexp.comparison.saved_runs import SavedRun
from lmexp.experiments.inputs import settings_of
from lmexp.experiments.run import current_inputs
from lmexp.experiments.sweep import SearchSweep
from lmexp.experiments.sweep_summary import summarize
from lmexp.runtime import processes
from lmexp.tracking import console, sweeps
from lmexp.tracking.inputs import differences
from lmexp.tracking.keys import override_key
from lmexp.tracking.run import changed_input_error

Overrides = tuple[str, ...]  # of one run, besides those that all runs share
Results = Mapping[Overrides, SavedRun]
Launcher = Callable[[Sequence[Overrides]], Sequence[str | None]]  # runs jobs, and gives the error of each


class Search:
    """A subclass has `next_runs`. The keys of its YAML file are its constructor's arguments.

    A search saves nothing but its runs. One that is launched again is asked the same questions from the start, and
    the runs that its folder holds are read in place of being run. So it may keep whatever that replay rebuilds.
    """

    max_runs: int | None = None  # a budget, which counts the runs of earlier launches too
    implied_keys: ClassVar[
        tuple[str, ...]
    ] = ()  # follow from a run's other overrides, and so stay out of its name

    def next_runs(self, sweep: SearchSweep, results: Results) -> Iterable[Sequence[str]]:
        """The overrides of each run that is wanted now. The search ends when `results` has them all."""
        raise NotImplementedError

    def progress(self, sweep: SearchSweep, results: Results) -> dict[str, Any]:
        """Facts to print before a round."""
        return {}

    def conclude(self, sweep: SearchSweep, results: Results) -> bool:
        """Say and save what was found, also after a stop. False makes the exit code 1, as a crashed run does."""
        if _wanted(self, sweep, results):
            summarize(sweep, "stopped")
        else:
            summarize(sweep, "failed" if any(run.crashed for run in results.values()) else "finished")
        return True


def run_rounds(search: Search, sweep: SearchSweep, launch: Launcher) -> bool:
    """Launch round after round, and conclude. Gives whether all went well."""
    results: dict[Overrides, SavedRun] = {}
    try:
        while wanted := _wanted(search, sweep, results):
            if search.max_runs is not None:
                wanted = wanted[: search.max_runs - len(results)]
            if not wanted:
                break
            results |= {each: run for each in wanted if (run := _reusable_run(sweep, each))}
            if missing := [each for each in wanted if each not in results]:
                _announce(search, sweep, results, missing)
                for overrides, error in zip(missing, launch(missing), strict=True):
                    results[overrides] = _launched_run(sweep, overrides, error)
    except KeyboardInterrupt:
        if processes.is_main():
            search.conclude(sweep, results)
        raise
    is_sound = search.conclude(sweep, results) if processes.is_main() else True
    return is_sound and not any(run.crashed for run in results.values())


def _wanted(search: Search, sweep: SearchSweep, results: Results) -> list[Overrides]:
    wanted = list(search.next_runs(sweep, results) or ())
    if any(isinstance(overrides, str) for overrides in wanted):
        raise UserError(
            f'{type(search).__name__}.next_runs should give a list for each run, as in [["lr=0.1"]].'
        )
    return [overrides for overrides in dict.fromkeys(map(tuple, wanted)) if overrides not in results]


def _announce(search: Search, sweep: SearchSweep, results: Results, missing: list[Overrides]) -> None:
    keys = [override_key(word) for overrides in missing for word in overrides]
    keys = [key for key in keys if key not in search.implied_keys]
    processes.on_main(lambda: sweeps.add_swept_keys(sweep.folder, keys))
    title = (
        f"The {type(search).__name__.lower()}, after {len(results)} run(s), starts a round of {len(missing)}"
    )
    console.facts(title, search.progress(sweep, results))


def _saved_run(sweep: SearchSweep, overrides: Overrides) -> SavedRun | None:
    inputs = settings_of(sweep.config_of(overrides))
    folder = processes.on_main(lambda: sweeps.find_job(sweep.folder, inputs))
    return processes.on_main(lambda: SavedRun.read(folder)) if folder else None


def _reusable_run(sweep: SearchSweep, overrides: Overrides) -> SavedRun | None:
    """The run of an earlier launch, if it came to an end with the inputs that the job would have now."""
    run = _saved_run(sweep, overrides)
    if run is None or run.crashed:
        return None
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):  # the job said all this when it ran
        changes = differences(run.inputs, current_inputs(sweep.config_of(overrides), run.folder))
    if changes and changes[0].kind == "content":  # after an edit of code, the job runs again instead
        raise changed_input_error(changes[0], run.folder)
    return None if changes else run


def _launched_run(sweep: SearchSweep, overrides: Overrides, error: str | None) -> SavedRun:
    run = _saved_run(sweep, overrides)
    if run and (error is None or run.diverged):
        return run
    return SavedRun(sweep.folder, record={"overrides": list(overrides)}, problem=f"failed: {error}")
