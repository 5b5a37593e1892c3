"""How a sweep ends: the ranking, the report, the winner, and what to type next."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lmexp.comparison import findings
from lmexp.comparison.comparison import Comparison, compare_runs
from lmexp.comparison.groups import spelled
from lmexp.comparison.report import write_report
from lmexp.comparison.saved_runs import SavedRun, run_folders
from lmexp.experiments.publish import push_winner
from lmexp.experiments.sweep import Ending, Sweep
from lmexp.tasks.same_text import on_common_sample
from lmexp.tracking import console, runs, sweeps
from lmexp.tracking.commands import command, override, quoted, short_path
from lmexp.tracking.keys import override_key

FIRST_SEEDS = 3  # with two, an interval is 13 standard errors wide on each side
MOST_SUGGESTED_SEEDS = 20


def summarize(sweep: Sweep, ending: Ending) -> None:
    complete = ending != "stopped"
    jobs = [run for run in map(SavedRun.read, run_folders(sweep.folder, 1)) if run.is_ranked]
    refusals = sweeps.refusals(sweep.folder)
    if not jobs:
        return
    stale = runs.stale_jobs(job.folder for job in jobs)
    for job in jobs:
        if job.folder in refusals:  # what its folder holds is not what was asked for
            job.problem = f"failed: {refusals[job.folder]}"
        elif job.folder in stale:
            job.problem = f"stale: it ran an earlier version of {stale[job.folder]}"
    comparison = compare_runs(on_common_sample(jobs, None))
    findings.show(comparison)

    winner = comparison.winner
    model = runs.model_of(winner.folder) if winner else None
    places = {"winner": short_path(model or winner.folder)} if winner else {}
    places["report"] = short_path(write_report(comparison, sweep.folder.name, sweep.folder))
    failed = sum(each.reason.startswith(("failed", "diverged")) for each in comparison.left_out)
    counts = f"{sum(not job.problem for job in jobs)} finished, {failed} failed"
    earlier = " in an earlier launch" if failed and ending == "finished" else ""
    console.facts(f"The sweep {'has ended' if complete else 'was stopped'}: {counts}{earlier}", places)

    steps = {}
    if ending != "finished":
        steps["retry what failed" if complete else "continue"] = repeated(sweep, sweep.overrides)
    if winner and complete and (overrides := _fresh_seeds(comparison)) and (grid := _as_grid(sweep)):
        fresh = replace(grid, folder=sweep.folder.with_name(f"{sweep.folder.name}-fresh"))
        steps["the best two on fresh seeds"] = repeated(fresh, overrides)
    if winner and len(comparison.groups) > 1:
        asked = {"task": "compare", "task.runs": short_path(sweep.folder)}
        if groups := [key for key in comparison.varied if key in winner.record.get("choices", {})]:
            asked["task.by"] = groups[0]
        steps["compare"] = command("evaluate", asked)
    if winner and model:
        steps["try the winner"] = _generate(winner, short_path(model))
    if steps:
        console.facts("Next", steps)
    if model and complete:
        push_winner(model, sweep)


def _as_grid(sweep: Sweep) -> Sweep | None:
    """Another sweeper would sample from the advised lists. One that a file chose cannot be left out."""
    words = [word for word in sweep.launch_words if not re.match(r"hydra[./]sweeper", override_key(word))]
    was_typed = any(override_key(word) == "hydra/sweeper" for word in sweep.launch_words)
    return replace(sweep, launch_words=words) if sweep.is_grid or was_typed else None


def repeated(sweep: Sweep, overrides: Sequence[str]) -> str:
    folder = override("hydra.sweep.dir", short_path(sweep.folder))
    return f"{command(sweep.script, {})} {quoted([*sweep.launch_words, *overrides])} {folder}"


def _fresh_seeds(comparison: Comparison) -> list[str]:
    """The overrides of the smallest grid that holds the best two settings, if it is undecided between them.

    The seeds are new and their number is fixed beforehand, so the one verdict on them has its stated error rate.
    """
    lead = comparison.lead
    if not lead or lead.outcome(comparison.margin) != "undecided":
        return []
    if comparison.groups[0].runs[0].record.get("script") != "train":
        return []
    count = (lead.seeds_needed or 0) if lead.interval else FIRST_SEEDS
    pair = [group.runs[0] for group in comparison.groups[:2]]
    first_seed = 1 + max(run.seed for group in comparison.groups for run in group.runs)
    if not 0 < count <= MOST_SUGGESTED_SEEDS:
        return []
    words = dict(pair[1].typed | pair[0].typed)
    for key in words.keys() & set(comparison.varied):
        values = [
            run.typed[key].partition("=")[2] if key in run.typed else spelled(run.values.get(key))
            for run in pair
        ]
        words[key] = f"{words[key].partition('=')[0]}={','.join(dict.fromkeys(values))}"
    seeds = range(first_seed, first_seed + count)
    return list((words | {"seed": f"seed={','.join(map(str, seeds))}"}).values())


def _generate(winner: SavedRun, path: str) -> str:
    chat = {"task.chat": "true"} if Path(path, "chat_template.jinja").exists() else {}
    return command("evaluate", {"task": "generate", "model.path": path} | chat, winner.inputs.plugins())
