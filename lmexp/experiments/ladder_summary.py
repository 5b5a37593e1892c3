"""How a ladder ends: the laws, the predictions with their commands, scaling.json, and what to type next."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from lmexp.checks import UserError
from lmexp.comparison.saved_runs import SavedRun
from lmexp.comparison.scaling.climb import Climb
from lmexp.comparison.scaling.outcome import PREDICTED, Outcome, Prediction
from lmexp.comparison.scaling.points import gather
from lmexp.experiments.inputs import settings_of
from lmexp.experiments.run import sweep_tracker
from lmexp.experiments.rungs import Rung
from lmexp.experiments.search import Overrides
from lmexp.experiments.sweep import SearchSweep
from lmexp.experiments.sweep_summary import repeated
from lmexp.runtime.files import digest, discard, write_json
from lmexp.tasks.evaluate.scaling import present
from lmexp.tasks.same_text import on_common_sample
from lmexp.tracking import console, runs
from lmexp.tracking.commands import command, override, quoted, short_path
from lmexp.tracking.inputs import differences
from lmexp.tracking.keys import override_key


@dataclass
class Entrant:
    name: str
    words: Overrides
    rungs: dict[int, Rung]  # by depth
    climb: Climb


def summarize_ladder(
    entrants: list[Entrant],
    saved: list[SavedRun],
    sweep: SearchSweep,
    predict: int | None,
    is_complete: bool,
    is_budget_spent: bool,
) -> bool:
    """Gives False if a ladder that has all its runs lacks a law. One that was stopped says only how to go on."""
    crashed = Counter(run.problem for run in saved if run.crashed)
    for problem, count in crashed.items():
        console.warn(f"{count} run(s) {problem}")
    if crashed or not is_complete:
        # Laws from a part of the runs would be one more look at them, and so one more chance of a false winner.
        overrides = sweep.overrides
        if is_budget_spent:
            overrides = [
                *(word for word in overrides if override_key(word) != "search.max_runs"),
                "search.max_runs=null",
            ]
        step = "retry what failed" if crashed else "continue"
        console.facts(
            f"The ladder is not complete, after {len(saved)} runs", {step: repeated(sweep, overrides)}
        )
        return True

    outcome = Outcome.of(gather(on_common_sample(saved, None), list(sweep.swept)))
    commands = {}
    for entrant in entrants:
        _note_tuning(outcome, entrant)
        if predict and entrant.name in outcome.estimates:
            prediction = _predict(outcome, entrant, predict, sweep)
            if prediction.actual is None:
                commands[f"{entrant.name} at depth {predict}"] = prediction.command
                commands[f"{entrant.name} at its best split"] = prediction.best_split["command"]
    result = outcome.result() | {"by": list(sweep.swept)}
    write_json(sweep.folder / "scaling.json", result)
    with sweep_tracker(entrants[0].rungs[min(entrants[0].rungs)].config, sweep.folder, "scaling") as wandb:
        report = present(outcome, sweep.folder.name, sweep.folder, wandb)
    if not entrants[0].rungs[min(entrants[0].rungs)].config["keep_checkpoints"]:
        _discard_checkpoints(saved)

    places = {"laws": short_path(sweep.folder / "scaling.json"), "report": short_path(report)}
    if outcome.estimates:
        places["for a paper"] = short_path(sweep.folder / "paper")
    console.facts(f"The ladder has ended, after {len(saved)} runs", places)
    if commands:
        commands["then check the predictions"] = repeated(sweep, sweep.overrides)
        console.facts("Next", commands)
    return len(outcome.estimates) == len(entrants)


def _note_tuning(outcome: Outcome, entrant: Entrant) -> None:
    if entrant.climb.stuck_at:
        outcome.warnings.append(f"{entrant.name} diverged in every run at depth {entrant.climb.stuck_at}.")
    for depth, key, side in entrant.climb.edges:
        outcome.warnings.append(
            f"At depth {depth}, {entrant.name} may do better with a {side} {key} than any tried."
        )


def _predict(outcome: Outcome, entrant: Entrant, depth: int, sweep: SearchSweep) -> Prediction:
    rung = Rung.of(sweep, entrant.words, depth)
    prediction = outcome.predict(entrant.name, rung.parameters, rung.tokens)
    words = rung.plain_run(entrant.climb.values_at(depth))
    folder = _folder_for(words, depth, sweep)
    prediction.command = _command(words, folder, sweep)
    if runs.is_run(folder) and not (run := SavedRun.read(folder)).crashed:
        if differences(run.inputs, settings_of(sweep.config_of(words))) or run.diverged:
            outcome.warnings.append(
                f"{short_path(folder)} diverged or had other settings, so the prediction did not hold."
            )
        else:
            prediction.actual = run.numbers.get(outcome.evidence.metric)

    # The depth that is nearest to the best split, for as many tokens as the same compute allows.
    best = prediction.best_split
    nearest = _nearest_depth(entrant, best["parameters"], sweep)
    rung = Rung.of(sweep, entrant.words, nearest)
    tokens = (
        best["tokens"]
        * (best["parameters"] / rung.parameters) ** outcome.estimates[entrant.name].flops.size_exponent
    )
    words = rung.plain_run(entrant.climb.values_at(nearest), round(rung.steps * tokens / rung.tokens))
    best |= {"depth": nearest, "command": _command(words, _folder_for(words, nearest, sweep), sweep)}
    return prediction


def _nearest_depth(entrant: Entrant, parameters: float, sweep: SearchSweep) -> int:
    distances = {}
    for depth in range(1, 4 * max(entrant.rungs) + 100):
        try:
            rung = entrant.rungs.get(depth) or Rung.of(sweep, entrant.words, depth)
        except UserError:  # the model may not exist at every depth, or not fit this machine
            continue
        distances[depth] = abs(math.log(rung.parameters / parameters))
        if rung.parameters > parameters:
            break
    return min(distances, key=distances.__getitem__)


def _folder_for(words: Overrides, depth: int, sweep: SearchSweep) -> Path:
    return sweep.folder / PREDICTED / f"depth-{depth}-{digest(words)[:8]}"


def _command(words: Overrides, folder: Path, sweep: SearchSweep) -> str:
    replaced = {*sweep.swept, *map(override_key, words)}
    common = [
        word
        for word in sweep.overrides
        if override_key(word) not in replaced and override_key(word).split(".")[0] != "search"
    ]
    # One run needs no launcher, but it must find the user's configs.
    flags = [word for word in sweep.launch_words if not re.match(r"-m$|--multirun$|[+~]*hydra[./]", word)]
    place = override("hydra.run.dir", short_path(folder))
    return f"{command(sweep.script, {})} {quoted([*flags, *common, *words])} {place}"


def _discard_checkpoints(saved: list[SavedRun]) -> None:
    """They were kept for the shorter lengths to start from."""
    for run in saved:
        for folder in runs.checkpoints(run.folder).values():
            discard(folder)
