"""`search=contest`: the entrants from the command line, and Hydra's launcher for each round."""

import itertools
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import cache
from io import StringIO
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from lmexp.checks import UserError
from lmexp.cli.app import CommandLine
from lmexp.cli.messages import JobFailed
from lmexp.cli.settle import settle
from lmexp.cli.workers import Workers
from lmexp.components import build_settings
from lmexp.experiments.contest import Contest, Search, Words
from lmexp.experiments.contest_summary import summarize_contest
from lmexp.experiments.run import working_folder_importable
from lmexp.experiments.sweep import Sweep
from lmexp.runtime import processes
from lmexp.tracking import sweeps
from lmexp.tracking.launch import Launch


def run_contest(
    app: Hydra,
    line: CommandLine,
    config: DictConfig,
    parsed: dict[str, Override],
    sweep: Sweep,
    workers: Workers,
) -> None:
    """`config` is the sweep's own, and `parsed` has each override of its jobs by key."""
    search = build_settings(Search, {"search": OmegaConf.to_container(config.search, resolve=True)}, "search")
    parsed = {key: override for key, override in parsed.items() if key.split(".")[0] != "search"}
    swept = {key: _words_of(override) for key, override in parsed.items() if override.is_sweep_override()}
    common = [str(override.input_line) for key, override in parsed.items() if key not in swept]
    entering = [key for key in swept if key not in search.across_keys]
    _check_keys(search, swept, entering)
    search = replace(search, tune=[key for key in search.tuned_keys if key not in swept])

    workers.is_brief = True  # dozens of runs would bury what the rounds say
    context = HydraContext(app.config_loader, Callbacks(config))
    launcher = Plugins.instance().instantiate_launcher(
        hydra_context=context, task_function=workers, config=config
    )
    launched = 0

    def launch(jobs: Sequence[Words]) -> list[str | None]:
        nonlocal launched
        returns = launcher.launch(jobs, initial_job_idx=launched)
        first = launched
        launched = launched + len(jobs)
        failures = workers.wait()
        return [
            str(each._return_value) if each.status == JobStatus.FAILED else failures.get(number)
            for number, each in enumerate(returns, start=first)
        ]

    @cache
    def settled(*words: str) -> dict[str, Any]:
        composed = app.config_loader.load_sweep_config(config, list(words))
        choices = {group: name for group, name in composed.hydra.runtime.choices.items() if "/" not in group}
        with open_dict(composed):
            del composed["hydra"]
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):  # the job will say all this again
            return settle(composed, Launch(line.script, list(words), choices, sweep.folder.name))

    with working_folder_importable():
        entrants, stages = _combinations(swept, entering), _combinations(swept, search.across_keys)
        contest = Contest(
            sweep.folder, search, common, entrants, stages, lambda words: settled(*words), launch
        )
        processes.on_main(lambda: sweeps.begin(sweep.folder, [*search.tuned_keys, "seed"]))
        try:
            contest.hold()
        finally:
            is_sound = not processes.is_main() or summarize_contest(contest, sweep)
    if not is_sound:
        raise JobFailed


def _words_of(override: Override) -> Words:
    if not override.is_discrete_sweep():
        raise UserError(f"{override.input_line}: a contest's entrants are a list of values, as in a,b.")
    return [
        f"{override.get_key_element()}={value}" for value in dict.fromkeys(override.sweep_string_iterator())
    ]


def _combinations(swept: dict[str, Words], keys: list[str]) -> dict[str, Words]:
    """By a name such as "model=llama optimizer=muon"."""
    choices = itertools.product(*(swept[key] for key in keys))
    return {" ".join(word.lstrip("+") for word in words): list(words) for words in choices}


def _check_keys(search: Search, swept: dict[str, Words], entering: list[str]) -> None:
    if "seed" in swept:
        raise UserError(
            "A contest chooses its seeds. Give seed one value, and their number as search.max_seeds."
        )
    for key in search.across_keys:
        if key not in swept:
            raise UserError(f"search.across={key} needs the values to go across, as in {key}=a,b.")
    if len(_combinations(swept, entering)) < 2:
        raise UserError("A contest needs two entrants or more, as in optimizer=luminav,muon,adamw.")
