"""How a sweep ends: the ranking, the report, the winner, and what to type next."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lmexp.checks import listed
from lmexp.comparison import findings
from lmexp.comparison.comparison import Comparison, LeftOut, compare_runs
from lmexp.comparison.groups import spelled
from lmexp.comparison.report import write_report
from lmexp.comparison.saved_runs import SavedRun, run_folders
from lmexp.components import bind
from lmexp.experiments.sweep import Ending, Sweep
from lmexp.tracking import console, runs, sweeps
from lmexp.tracking.commands import command, override, quoted, short_path
from lmexp.tracking.run import edited_files
from lmexp.tracking.services.hub_push import HubSettings, push_model

FIRST_SEEDS = 3  # with two, an interval is 13 standard errors wide on each side
MOST_SUGGESTED_SEEDS = 20


def summarize(sweep: Sweep, ending: Ending) -> None:
    complete = ending != "stopped"
    jobs = [run for run in map(SavedRun.read, run_folders(sweep.folder, 1)) if run.is_ranked]
    refusals = sweeps.refusals(sweep.folder).items()
    refused = [LeftOut(folder, folder.name, f"failed: {reason}") for folder, reason in refusals]
    if not jobs and not refused:
        return
    _mark_stale(jobs)
    comparison = compare_runs(jobs)
    comparison = replace(comparison, left_out=comparison.left_out + refused)
    findings.show(comparison)

    model = runs.model_of(comparison.winner.folder) if comparison.groups else None
    places = {"winner": short_path(model or comparison.winner.folder)} if comparison.groups else {}
    places["report"] = short_path(write_report(comparison, sweep.folder.name, sweep.folder))
    failed = sum(each.reason.startswith(("failed", "diverged")) for each in comparison.left_out)
    counts = f"{sum(not job.problem for job in jobs)} finished, {failed} failed"
    earlier = " in an earlier launch" if failed and ending == "finished" else ""
    console.facts(f"The sweep {'has ended' if complete else 'was stopped'}: {counts}{earlier}", places)

    steps = {}
    if ending != "finished":
        steps["retry what failed" if complete else "continue"] = repeated(sweep, sweep.overrides)
    if complete and (overrides := _fresh_seeds(comparison)):
        fresh = replace(sweep, folder=sweep.folder.with_name(f"{sweep.folder.name}-fresh"))
        steps["the best two on fresh seeds"] = repeated(fresh, overrides)
    if len(comparison.groups) > 1:
        kinds = [key for key in comparison.varied if key in comparison.winner.record.get("choices", {})]
        asked = {"task": "compare", "task.runs": short_path(sweep.folder)}
        steps["compare"] = command("evaluate", asked | ({"task.by": kinds[0]} if kinds else {}))
    if model:
        steps["try the winner"] = _generate(comparison.winner, short_path(model))
    if steps:
        console.facts("Next", steps)
    if model and complete and sweep.hub.get("repo_id"):
        push_model(model, bind(HubSettings, sweep.hub, "hub.")())


def _mark_stale(jobs: list[SavedRun]) -> None:
    """A job of an earlier launch that was not asked for again may have run an earlier version of the code."""
    newest: dict[str, str] = {}
    for job in sorted(
        (job for job in jobs if job.code), key=lambda job: (job.folder / "run.json").stat().st_mtime
    ):
        newest |= job.code
    for job in jobs:
        if edited := edited_files(job.record, newest):
            job.problem = f"stale: it ran an earlier version of {edited[0]}"


def repeated(sweep: Sweep, overrides: Sequence[str]) -> str:
    folder = override("hydra.sweep.dir", short_path(sweep.folder))
    return f"{command(sweep.script, {})} {quoted([*sweep.launch_words, *overrides])} {folder}"


def _fresh_seeds(comparison: Comparison) -> list[str]:
    """The overrides of the smallest grid that holds the best two settings, if it is undecided between them.

    The seeds are new and their number is fixed beforehand, so the one verdict on them has its stated error rate.
    """
    lead = comparison.lead
    if (
        not lead
        or lead.outcome(comparison.margin) != "undecided"
        or comparison.winner.record.get("script") != "train"
    ):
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
    modules = listed(winner.config.get("plugins") or None)
    # Training imports a model's class by its _target_, but loading imports nothing.
    home = winner.values["model._target_"].rpartition(".")[0]
    modules += [home] if home.partition(".")[0] != "lmexp" and home not in modules else []
    imports = " " + quoted([f"plugins=[{','.join(modules)}]"]) if modules else ""
    return command("evaluate", {"task": "generate", "model.path": path} | chat) + imports
