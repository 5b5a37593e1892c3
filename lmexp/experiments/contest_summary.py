"""How a contest ends: the verdicts, verdict.json, the report, and what to type next."""

from collections import Counter
from dataclasses import replace
from functools import partial

from lmexp.comparison import charts, findings
from lmexp.comparison.comparison import Comparison, compare_runs
from lmexp.comparison.contest import outcome
from lmexp.comparison.contest.findings import contest_sentences, contest_tables
from lmexp.comparison.contest.outcome import Stage
from lmexp.comparison.contest.rules import Trial
from lmexp.comparison.groups import is_setting
from lmexp.comparison.metric import comparability_warnings
from lmexp.comparison.report import Headlines, write_report
from lmexp.comparison.saved_runs import SavedRun
from lmexp.components import bind
from lmexp.experiments.contest import Contest
from lmexp.experiments.sweep import Sweep
from lmexp.experiments.sweep_summary import repeated
from lmexp.runtime.files import write_json
from lmexp.tracking import console, runs
from lmexp.tracking.commands import short_path
from lmexp.tracking.experiment import override_key
from lmexp.tracking.services.hub_push import HubSettings, push_model


def summarize_contest(contest: Contest, sweep: Sweep) -> bool:
    """Gives whether every run came to a result or diverged."""
    stages = contest.state()
    everything = [run for stage in stages for run in stage.runs.values()]
    crashed = [run for run in everything if run.problem and not run.diverged]
    warnings = _warnings(contest, stages, crashed)
    tables = contest_tables(stages)
    sentences = contest_sentences(stages)
    still_open = outcome.open_points(stages)
    write_json(sweep.folder / "verdict.json", outcome.verdict_file(stages, warnings))

    confirmed = _compare(contest, stages, [run for stage in stages for run in _fresh_runs(stage)])
    tuning = _compare(
        contest, stages, [stage.runs[trial] for stage in stages for trial in _tuning_trials(stage)]
    )
    if confirmed.by and confirmed.by.target is not None:
        tables["time_to_target"] = findings.time_to_target(confirmed, confirmed.by)
    drawings = {"leads": partial(charts.leads, stages), "keys": partial(charts.against_keys, tuning)}
    headlines = Headlines(sentences + still_open, warnings, tables, {"heat_map": lambda: None, **drawings})
    shown = replace(confirmed, left_out=tuning.left_out + confirmed.left_out)
    report = write_report(shown, sweep.folder.name, sweep.folder, headlines, for_paper=True)

    console.table(tables["entrants"].title, tables["entrants"].columns, tables["entrants"].rows)
    console.say()
    for sentence in sentences:
        console.say(sentence, "bold")
    for warning in warnings:
        console.warn(warning)
    for point in still_open:
        console.say(f"Still open: {point}")
    best = [run for run in stages[-1].fresh_runs(stages[-1].ranked[0]) if not run.problem]
    model = runs.model_of(best[0].folder) if best else None
    places = {"verdict": short_path(sweep.folder / "verdict.json"), "report": short_path(report)}
    places |= {"for a paper": short_path(sweep.folder / "paper")} | (
        {"a model of the first": short_path(model)} if model else {}
    )
    if contest.is_out_of_runs:
        others = [word for word in sweep.overrides if override_key(word) != "search.max_runs"]
        places["continue without a budget"] = repeated(sweep, [*others, "search.max_runs=null"])
    elif crashed or any(stage.standing.needed for stage in stages):
        places["retry what failed" if crashed else "continue"] = repeated(sweep, sweep.overrides)
    ending = (
        "has used search.max_runs"
        if contest.is_out_of_runs
        else "is not complete"
        if still_open
        else "has ended"
    )
    console.facts(f"The contest {ending}, after {len(everything)} runs", places)
    if model and not still_open and sweep.hub.get("repo_id"):
        push_model(model, bind(HubSettings, sweep.hub, "hub.")())
    return not crashed and all(
        tuning.needed or tuning.has_result for stage in stages for tuning in stage.standing.tunings.values()
    )


def _fresh_runs(stage: Stage) -> list[SavedRun]:
    return [run for name in stage.ranked for run in stage.fresh_runs(name)]


def _tuning_trials(stage: Stage) -> list[Trial]:
    return [trial for trial in stage.runs if trial.seed == stage.standing.rules.tuning_seed]


def _compare(contest: Contest, stages: list[Stage], found: list[SavedRun]) -> Comparison:
    """For the report's usual charts and tables. Its own verdicts, which know nothing of the looks, are not used."""
    metric, finished = stages[0].metric, [run for run in found if not run.problem]
    keys = list(dict.fromkeys(override_key(word) for words in contest.entrants.values() for word in words))
    kinds = {str([run.values.get(key) for key in keys]) for run in finished}
    can_part = (
        len(stages) == 1
        and len(kinds) > 1
        and all(is_setting(key) and key in finished[0].values for key in keys)
    )
    return compare_runs(found, metric.name if metric else None, keys if can_part else ())


def _warnings(contest: Contest, stages: list[Stage], crashed: list[SavedRun]) -> list[str]:
    warnings = [outcome.at(stage, warning) for stage in stages for warning in stage.warnings()]
    varied = [override_key(word) for words in contest.entrants.values() for word in words]
    for stage in stages:
        finished = [run for run in _fresh_runs(stage) if not run.problem]
        if stage.metric:
            warnings += [
                outcome.at(stage, each) for each in comparability_warnings(finished, stage.metric, varied)
            ]
    for problem, count in Counter(run.problem for run in crashed).items():
        warnings.append(f"{count} run(s) do not count, since they {problem}")
    return warnings
