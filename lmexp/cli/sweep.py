"""`-m`: begin a sweep, let Hydra launch its jobs, and sum it up however it ends."""

import math
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lmexp.checks import UserError, first_line
from lmexp.cli.app import CommandLine
from lmexp.cli.messages import JobFailed
from lmexp.cli.values import spell
from lmexp.cli.workers import Job, Workers, workers_for
from lmexp.experiments.sweep import Ending, Sweep
from lmexp.runtime.signals import handled_by, interrupt
from lmexp.tracking import sweeps
from lmexp.tracking.keys import override_key

VISIBLE_GPUS = "LMEXP_VISIBLE_GPUS"
SweepWatcher = Callback  # does nothing; a copy of the first release's conf/common.yaml names it


def run_sweep(app: Hydra, line: CommandLine, config: DictConfig, job: Job) -> None:
    parsed = _parse_overrides(config)
    with ExitStack() as lock:
        folder = _begin(config, parsed, lock)
        try:
            _launch(app, line, config, job, folder)
        finally:
            if os.environ.get("RANK", "0") == "0" and not _has_jobs(folder):
                # No job began, as after a mistyped key. This must not pass for the newest sweep.
                lock.close()
                shutil.rmtree(folder, ignore_errors=True)


def _launch(app: Hydra, line: CommandLine, config: DictConfig, job: Job, folder: Path) -> None:
    parsed, is_search = _parse_overrides(config), bool(config.get("search"))
    overrides = [*line.overrides, "hydra.mode=MULTIRUN", f"hydra.sweep.dir={spell(folder)}"]
    sweep = _describe(line, config, folder)
    os.environ[VISIBLE_GPUS] = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
    ending: Ending = "stopped"
    try:
        with (
            handled_by(interrupt),
            workers_for(job, config, _count_jobs(parsed)) as workers,
        ):
            if is_search:
                from lmexp.cli.search import run_search  # and with it torch

                named = app.compose_config(
                    line.config_name, overrides, RunMode.MULTIRUN, line.configures_logging
                )
                run_search(app, named, parsed, sweep, workers)
            else:
                _run_all(app, line, overrides, workers)
        ending = "finished"
    except JobFailed:
        ending = "failed"  # Hydra raises a job's failure only after the last job
        raise
    except Exception as error:
        reason = first_line(error)
        if type(error).__module__.partition(".")[0] in ("joblib", "submitit"):
            raise UserError(
                f"The launcher lost a job, perhaps for lack of memory or time: {reason}"
            ) from None
        raise
    finally:
        if os.environ.get("RANK", "0") == "0" and _has_jobs(folder) and not is_search:
            from lmexp.experiments.sweep_summary import summarize  # and with it torch and matplotlib

            summarize(sweep, ending)


def _run_all(app: Hydra, line: CommandLine, overrides: list[str], workers: Workers) -> None:
    try:
        app.multirun(line.config_name, workers, overrides, line.configures_logging)
    except JobFailed:
        workers.wait()
        raise
    if workers.wait():
        raise JobFailed


def _count_jobs(parsed: dict[str, Override]) -> int:
    """Of a search, its entrants. An interval, which only a sweeper of another kind takes, counts as one."""
    lists = (each for each in parsed.values() if each.is_choice_sweep() or each.is_range_sweep())
    return math.prod(len(list(each.sweep_string_iterator())) for each in lists)


def restore_visible_gpus() -> None:
    """submitit's local launcher shows each job no GPU, or the same ones. A job picks its own among all."""
    if os.environ.get("SUBMITIT_EXECUTOR") == "local" and VISIBLE_GPUS in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ[VISIBLE_GPUS]
        if os.environ[VISIBLE_GPUS] == "all":
            del os.environ["CUDA_VISIBLE_DEVICES"]


def _parse_overrides(config: DictConfig) -> dict[str, Override]:
    typed: Any = OmegaConf.to_container(config.hydra.overrides, resolve=False)
    # An experiment's file can hold the lists of values; the command line outranks it.
    words = [f"{key}={values}" for key, values in (config.hydra.sweeper.get("params") or {}).items()]
    return {
        override_key(word): OverridesParser.create().parse_override(word) for word in words + typed["task"]
    }


def _begin(config: DictConfig, parsed: dict[str, Override], lock: ExitStack) -> Path:
    swept = [key for key, override in parsed.items() if override.is_sweep_override()]
    hub = _hub_of(config)
    if any(key.startswith("hub.") for key in swept) or OmegaConf.is_interpolation(hub, "repo_id"):
        raise UserError("A sweep pushes only its winner, so give hub.repo_id one plain value.")

    def prepare() -> Path:
        if hub.get("repo_id"):
            _check_publishing(config)
        folder = Path(config.hydra.sweep.dir).absolute()
        lock.callback(sweeps.claim(folder).release)
        sweeps.begin(folder, swept)
        return folder

    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return prepare()
    from lmexp.runtime import processes

    processes.join()
    return processes.on_main(prepare)  # each process has named its own


def _hub_of(config: DictConfig) -> DictConfig:
    return config.hub if OmegaConf.is_dict(config.get("hub")) else OmegaConf.create()


def _describe(line: CommandLine, config: DictConfig, folder: Path) -> Sweep:
    typed: Any = OmegaConf.to_container(config.hydra.overrides.task, resolve=False)
    keys = {"hydra.sweep.dir", *map(override_key, typed)}
    others = [word for word in line.words if override_key(word) not in keys]
    is_grid = config.hydra.sweeper._target_.endswith(".BasicSweeper")
    return Sweep(folder, line.script, typed, others, is_grid, dict(_hub_of(config)))


def _check_publishing(config: DictConfig) -> None:
    from lmexp.components import build_settings, target_of
    from lmexp.experiments.publish import check_publishing
    from lmexp.experiments.run import working_folder_importable
    from lmexp.tracking.services.hub_push import HubSettings

    with working_folder_importable():
        task_class: Any = target_of({"_target_": config.task._target_}, "task")
    check_publishing(build_settings(HubSettings, {"hub": dict(config.hub)}, "hub"), task_class)


def _has_jobs(folder: Path) -> bool:
    own_files = {"sweep.json", "multirun.yaml", ".gpus", ".lock", sweeps.INDEX}
    return any(file.name not in own_files for file in folder.iterdir())
