"""How a contest ends: the verdicts, verdict.json, the report, and what to type next."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from lmexp.comparison import charts, findings
from lmexp.comparison.comparison import Comparison, compare_runs
from lmexp.comparison.contest import outcome
from lmexp.comparison.contest.findings import (
    contest_sentences,
    contest_summary,
    contest_tables,
    settling_overrides,
)
from lmexp.comparison.contest.outcome import Stage
from lmexp.comparison.metric import comparability_warnings
from lmexp.comparison.report import Headlines, write_report
from lmexp.comparison.saved_runs import SavedRun
from lmexp.experiments.publish import push_winner
from lmexp.experiments.sweep import Sweep
from lmexp.experiments.sweep_summary import repeated
from lmexp.runtime.files import write_json
from lmexp.tracking import console, runs
from lmexp.tracking.commands import short_path
from lmexp.tracking.keys import override_key


def summarize_contest(stages: list[Stage], sweep: Sweep, keys: list[str], is_budget_spent: bool) -> None:
    """`keys` are those in which the entrants differ."""
    everything = [run for stage in stages for run in stage.runs.values()]
    crashed = [run for run in everything if run.crashed]
    warnings = _warnings(stages, keys, crashed)
    sentences, still_open = contest_sentences(stages), outcome.open_points(stages)
    write_json(sweep.folder / "verdict.json", outcome.verdict_file(stages, warnings))
    headlines = Headlines(
        sentences + still_open, warnings, contest_tables(stages), {}, contest_summary(stages)
    )
    report = _write_report(stages, sweep, keys, headlines)

    findings.show_table(headlines.tables["entrants"])
    console.say()
    for sentence in sentences:
        console.say(sentence, "bold")
    for warning in warnings:
        console.warn(warning)
    for point in still_open:
        console.say(f"Still open: {point}")

    places = {"verdict": short_path(sweep.folder / "verdict.json"), "report": short_path(report)}
    if (sweep.folder / "paper").exists():
        places["for a paper"] = short_path(sweep.folder / "paper")
    best = stages[-1].leading_run
    if model := runs.model_of(best.folder) if best else None:
        places["a model of the first"] = short_path(model)
    ending = "is not complete" if still_open else "has ended"
    wants_runs = any(stage.needed for stage in stages)
    if wants_runs and is_budget_spent:
        ending = "has used search.max_runs"
        others = [word for word in sweep.overrides if override_key(word) != "search.max_runs"]
        places["continue without a budget"] = repeated(sweep, [*others, "search.max_runs=null"])
    elif crashed or wants_runs:
        places["retry what failed" if crashed else "continue"] = repeated(sweep, sweep.overrides)
    elif words := settling_overrides(stages):
        kept = [word for word in sweep.overrides if override_key(word) not in map(override_key, words)]
        longer = replace(sweep, folder=sweep.folder.with_name(f"{sweep.folder.name}-longer"))
        places["settle what is undecided"] = repeated(longer, [*kept, *words])
    console.facts(f"The contest {ending}, after {len(everything)} runs", places)
    if model and not still_open:
        push_winner(model, sweep)


def _write_report(stages: list[Stage], sweep: Sweep, keys: list[str], headlines: Headlines) -> Path:
    confirmed = _compare(stages, keys, [run for stage in stages for run in stage.all_fresh_runs()])
    tuning = _compare(stages, keys, [run for stage in stages for run in stage.tuning_runs()])
    if confirmed.by and confirmed.by.target is not None:
        headlines.tables["time_to_target"] = findings.time_to_target(confirmed, confirmed.by)
    starts = [values for stage in stages for values in stage.standing.rules.starts.values()]
    tuned_keys = {key for values in starts for key, _ in values}
    headlines.charts.update(
        heat_map=lambda: None,
        leads=partial(charts.leads, stages),
        keys=partial(charts.against_keys, tuning, tuned_keys),
    )
    shown = replace(confirmed, left_out=tuning.left_out + confirmed.left_out)
    is_comparable = not any(stage.obstacle for stage in stages)
    return write_report(
        shown, sweep.folder.name, sweep.folder, headlines, for_paper=is_comparable, keys_are_tuned=True
    )


def _compare(stages: list[Stage], keys: list[str], found: list[SavedRun]) -> Comparison:
    """For the report's usual charts and tables. Its own verdicts, which know nothing of the looks, are not used."""
    metric = stages[0].metric.name if stages[0].metric else None
    plain = compare_runs(found, metric)
    firsts = [group.runs[0] for group in plain.groups]
    entrants = {str([run.values.get(key) for key in keys]) for run in firsts}
    if len(stages) > 1 or len(entrants) < 2:
        return plain
    if not all(firsts[0].is_setting(key) and key in firsts[0].values for key in keys):
        return plain
    return compare_runs(found, metric, keys)


def _warnings(stages: list[Stage], keys: list[str], crashed: list[SavedRun]) -> list[str]:
    warnings = []
    for stage in stages:
        own = list(stage.warnings())
        if stage.metric:
            finished = [run for run in stage.all_fresh_runs() if not run.problem]
            own += comparability_warnings(finished, stage.metric, keys)
        warnings += [outcome.at(stage, warning) for warning in own]
    for problem, count in Counter(run.problem for run in crashed).items():
        warnings.append(f"{count} run(s) do not count, since they {problem}")
    return warnings
