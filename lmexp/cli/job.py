"""One job: its folder, its components, its task, and what is shown if it fails."""

import errno
import gc
import importlib
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lmexp.checks import Interrupted, ProcessError, UserError
from lmexp.cli.build import bind, factory
from lmexp.cli.inputs import model_job, settle_inputs, train_job
from lmexp.cli.messages import JobFailed
from lmexp.cli.publish import publishing
from lmexp.cli.resume import resumed_config
from lmexp.runtime import processes
from lmexp.runtime.hardware import Hardware, is_out_of_memory
from lmexp.tracking import console, runs, sweeps
from lmexp.tracking.commands import command, short_path
from lmexp.tracking.experiment import LENGTH_KEYS, override_key
from lmexp.tracking.run import AlreadyFinished, Launch, Run, write_failure
from lmexp.tracking.wandb_run import WandbSettings


def run_job(script: str, composed: DictConfig) -> Any:
    """Gives the task's headline number, for sweepers to optimize."""
    hydra = HydraConfig.get()
    processes.join()
    made = Path(hydra.runtime.output_dir)
    folder = processes.on_main(lambda: made)  # each process of a torchrun job has named its own
    sweep = folder.parent.name if hydra.mode == RunMode.MULTIRUN else None
    choices = {
        group: option for group, option in hydra.runtime.choices.items() if not group.startswith("hydra/")
    }
    launch = Launch(script, list(hydra.overrides.task), choices, sweep)
    named = any(word.startswith("hydra.run.dir=") for word in hydra.overrides.hydra)
    config: dict[str, Any] = {"task": {"name": choices.get("task")}}
    try:
        config = _resolved(composed, launch)
        if config.get("resume"):
            folder = Path(str(config["resume"])).expanduser().absolute()
            if named and folder.resolve() != made.resolve():
                raise UserError(
                    "resume= continues a run in its own folder. Drop hydra.run.dir, or copy the run there."
                )
            config = resumed_config(folder, config, launch.overrides, choices)
        task = _settled_task(config, launch)
        if sweep:
            folder = processes.on_main(lambda: sweeps.folder_for(folder, config))
        return _run_task(task, config, folder, launch)
    except Interrupted:
        again = "" if sweep else f" Continue with: {command('train', {'resume': short_path(folder)})}"
        console.say(f"\nStopped and saved.{again}")
        raise
    except Exception as error:
        _show_failure(error, folder.name if sweep else None)
        if sweep and processes.is_main() and folder.parent == made.parent:
            with suppress(OSError):
                if runs.is_run(folder):
                    sweeps.note_refusal(folder, error)
                else:
                    write_failure(folder, config, error, {"overrides": launch.overrides})
        if processes.count() > 1 and not _is_shared(error):
            sys.exit(1)  # the others may be waiting for this one, and only its exit wakes them
        reason = str(error)
    finally:
        if not named and (processes.is_main() or not sweep):
            with suppress(OSError):
                made.rmdir()  # Hydra makes it before the job can decline; this removes an empty one only
    # Out here, since Hydra keeps a job's exception, and the first one's traceback holds the model.
    gc.collect()
    raise JobFailed(reason)


def _resolved(composed: DictConfig, launch: Launch) -> dict[str, Any]:
    try:
        config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(
            f"{error.full_key}: {str(error).splitlines()[0]}. Write a literal ${{ as \\${{."
        ) from None
    config["task"] = {"name": launch.choices.get("task") or launch.script} | config.get("task", {})
    typed = {override_key(word) for word in launch.overrides}
    if any(config.get(key) for key in typed.intersection(LENGTH_KEYS)):  # it outranks a recipe's length
        config |= {key: None for key in LENGTH_KEYS if key not in typed}
    return config


def _settled_task(config: dict[str, Any], launch: Launch) -> Any:
    _import_plugins(config["plugins"])
    name = config["task"]["name"]
    task = factory({key: value for key, value in config["task"].items() if key != "name"}, "task")()
    if task.script != launch.script:
        raise UserError(f"task={name} belongs to {task.script}.py, not {launch.script}.py.")
    if launch.script != "train" and processes.count() > 1:
        raise UserError(f"{launch.script}.py runs in one process. Start it without torchrun.")
    settle_inputs(config, launch, task)
    return task


def _run_task(task: Any, config: dict[str, Any], folder: Path, launch: Launch) -> Any:
    hardware = bind(Hardware, config["hardware"], "hardware.")()
    hardware.reset_peak_memory()
    run = Run(folder, config, launch, bind(WandbSettings, config["wandb"], "wandb.")())
    job = (train_job if launch.script == "train" else model_job)(run, hardware)
    torch.manual_seed(job.settings.seed)
    with publishing(run), run:
        try:
            return task(job)[task.headline]
        except AlreadyFinished:
            console.say(f"{run.path} has finished this experiment already.")
            return runs.read_result(folder)[task.headline]


def _import_plugins(modules: Any) -> None:
    """From the working folder too, which an installed script does not have on its path."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    for module in modules if isinstance(modules, list) else filter(None, [modules]):
        try:
            importlib.import_module(str(module))
        except ModuleNotFoundError as error:
            raise UserError(
                f"plugins: {error}. Give module names, found from {Path.cwd()} or PYTHONPATH."
            ) from None


def _is_shared(error: Exception) -> bool:
    """Whether every process of a torchrun job raises it."""
    return isinstance(error, UserError) and not isinstance(error, ProcessError)


def _show_failure(error: Exception, job: str | None) -> None:
    prefix = f"{job}: " if job else ""
    if _is_shared(error) and not processes.is_main():
        return
    if isinstance(error, UserError):
        console.error(f"{prefix}{error}")
    elif isinstance(error, OSError):
        full = error.errno == errno.ENOSPC or os.strerror(errno.ENOSPC) in str(error)
        console.error(
            f"{prefix}{error}"
            + (". Free some space and repeat the job; what it saved is intact." if full else "")
        )
    elif is_out_of_memory(error):
        console.error(
            f"{prefix}Out of memory. Lower hardware.micro_batch_tokens or seq_len, or use a smaller model."
        )
    else:
        traceback.print_exception(error)
        console.error(f"{prefix}{type(error).__name__}: {error}")
