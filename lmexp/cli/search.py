"""`search=`: Hydra composes the configs of a search's runs, and its launcher runs each round."""

from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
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
from lmexp.cli.messages import JobFailed
from lmexp.cli.resolve import resolve_config
from lmexp.cli.workers import Workers
from lmexp.components import build
from lmexp.experiments.run import working_folder_importable
from lmexp.experiments.search import Overrides, Search, run_rounds
from lmexp.experiments.sweep import SearchSweep, Sweep
from lmexp.tracking.launch import Launch


def run_search(
    app: Hydra, config: DictConfig, parsed: dict[str, Override], sweep: Sweep, workers: Workers
) -> None:
    """`config` is the sweep's own, and `parsed` has each override of its jobs by key."""
    parsed = {key: override for key, override in parsed.items() if key.split(".")[0] != "search"}
    swept = {key: _one_by_one(override) for key, override in parsed.items() if override.is_sweep_override()}
    common = [str(override.input_line) for key, override in parsed.items() if key not in swept]
    config_of = cache(lambda *overrides: _job_config(app, config, sweep.script, [*common, *overrides]))
    sweep = SearchSweep(**vars(sweep), swept=swept, config_of=lambda overrides: config_of(*overrides))

    context = HydraContext(app.config_loader, Callbacks(config))
    launcher = Plugins.instance().instantiate_launcher(
        hydra_context=context, task_function=workers, config=config
    )
    launched = 0

    def launch(jobs: Sequence[Overrides]) -> list[str | None]:
        nonlocal launched
        first, launched = launched, launched + len(jobs)
        returns = launcher.launch([[*common, *overrides] for overrides in jobs], initial_job_idx=first)
        failures = workers.wait()
        return [
            str(each._return_value) if each.status == JobStatus.FAILED else failures.get(number)
            for number, each in enumerate(returns, start=first)
        ]

    node: Any = OmegaConf.to_container(config.search, resolve=True)
    with working_folder_importable():
        search = build({"_target_": "lmexp.Contest"} | node, "search")  # the second release named no class
        if not isinstance(search, Search):
            raise UserError(f"search._target_: {node['_target_']} should be a subclass of lmexp.Search.")
        if not run_rounds(search, sweep, launch):
            raise JobFailed


def _one_by_one(override: Override) -> list[str]:
    if not override.is_discrete_sweep():
        raise UserError(f"{override.input_line}: a search's entrants are a list of values, as in a,b.")
    values = dict.fromkeys(override.sweep_string_iterator())
    return [f"{override.get_key_element()}={value}" for value in values]


def _job_config(app: Hydra, config: DictConfig, script: str, overrides: list[str]) -> dict[str, Any]:
    """What a job of this sweep would run."""
    composed = app.config_loader.load_sweep_config(config, overrides)
    choices = {group: name for group, name in composed.hydra.runtime.choices.items() if "/" not in group}
    with open_dict(composed):
        del composed["hydra"]
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):  # the job will say all this again
        return resolve_config(composed, Launch(script, overrides, choices))
