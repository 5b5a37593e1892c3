"""One job that Hydra has composed: resolve its config, run it, and show the user if it fails."""

import errno
import gc
import json
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from lmexp.checks import Interrupted, ProcessError, UserError
from lmexp.cli.messages import JobFailed
from lmexp.cli.resolve import resolve_config
from lmexp.cli.sweep import restore_visible_gpus
from lmexp.experiments.inputs import settings_of
from lmexp.experiments.run import run, working_folder_importable
from lmexp.runtime import processes
from lmexp.runtime.files import to_json
from lmexp.runtime.hardware import is_out_of_memory
from lmexp.tracking import console, runs, sweeps
from lmexp.tracking.commands import command, short_path
from lmexp.tracking.keys import flatten
from lmexp.tracking.launch import Launch
from lmexp.tracking.metric import Metric
from lmexp.tracking.run import write_failure


def run_for_hydra(script: str, composed: DictConfig) -> Any:
    """Gives the headline number, for sweepers to optimize."""
    hydra = HydraConfig.get()
    restore_visible_gpus()
    try:
        result = run_composed(script, composed)
        headline = runs.headline_of(result)
        _check_direction(hydra, headline)
        return dict(flatten(result))[headline.name] if headline else None
    except Interrupted as stop:
        handler = signal.getsignal(stop.signal_number)
        if signal.Signals(stop.signal_number).name == "SIGUSR2" and callable(handler):
            handler(stop.signal_number, None)  # submitit's, which puts the job back into the queue
        raise
    except Exception as error:
        _show_failure(error, Path(hydra.runtime.output_dir).name if hydra.mode == RunMode.MULTIRUN else None)
        if processes.count() > 1 and not _is_shared(error):
            sys.exit(1)  # the others may be waiting for this one, and only its exit wakes them
        reason = str(error)
    # Out here, since Hydra keeps a job's exception, and the first one's traceback holds the model.
    gc.collect()
    raise JobFailed(reason)


def run_composed(script: str, composed: DictConfig) -> dict[str, Any]:
    hydra = HydraConfig.get()
    processes.join()
    hydra_dir = Path(hydra.runtime.output_dir)
    is_named = any(word.startswith("hydra.run.dir=") for word in hydra.overrides.hydra)
    folder = processes.on_main(lambda: hydra_dir)  # each process of a torchrun job has named its own
    choices = {
        group: option for group, option in hydra.runtime.choices.items() if not group.startswith("hydra/")
    }
    sweep = folder.parent.name if hydra.mode == RunMode.MULTIRUN else None
    own_folders = [each.path for each in hydra.runtime.config_sources if each.provider == "command-line"]
    launch = Launch(script, list(hydra.overrides.task), choices, sweep, next(iter(own_folders), None))

    config: dict[str, Any] = {"task": {"name": choices.get("task")}}  # all that is known if resolving fails
    try:
        with working_folder_importable():
            config = resolve_config(composed, launch)
        if config.get("resume"):
            folder = Path(config["resume"])
            if is_named and folder.resolve() != hydra_dir.resolve():
                raise UserError(
                    "resume= continues a run in its own folder. Drop hydra.run.dir, or copy the run there."
                )
        if sweep:
            with working_folder_importable():
                folder = processes.on_main(lambda: sweeps.folder_for(folder, settings_of(config)))
        return json.loads(to_json(run(config, folder, launch)))  # as result.json has it
    except KeyboardInterrupt as stop:
        if script == "train" and runs.is_run(folder):
            again = "" if sweep else f" Continue with: {command('train', {'resume': short_path(folder)})}"
            console.say(
                f"\nStopped and saved.{again}" if isinstance(stop, Interrupted) else f"\nStopped.{again}"
            )
        raise
    except Exception as error:
        if sweep and processes.is_main() and folder.parent == hydra_dir.parent:
            _note_failure(folder, config, error, launch)
        raise
    finally:
        if not is_named and (processes.is_main() or not sweep):
            with suppress(OSError):
                hydra_dir.rmdir()  # Hydra makes it before the job can decline; this removes an empty one only


def _check_direction(hydra: Any, headline: Metric | None) -> None:
    """Optuna's sweeper minimizes unless it is told otherwise."""
    direction = hydra.sweeper.get("direction") if hydra.mode == RunMode.MULTIRUN else None
    wanted = "maximize" if headline and headline.higher_is_better else "minimize"
    if headline and direction and wanted not in str(direction):
        raise UserError(
            f"The sweeper would look for the worst {headline}. Set hydra.sweeper.direction={wanted}."
        )


def _note_failure(folder: Path, config: dict[str, Any], error: Exception, launch: Launch) -> None:
    """For the sweep's summary."""
    with suppress(OSError):
        if runs.is_run(folder):
            sweeps.note_refusal(folder, error)
        else:
            write_failure(folder, config, error, {"overrides": launch.overrides})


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
        is_full = error.errno == errno.ENOSPC or os.strerror(errno.ENOSPC) in str(error)
        fix = ". Free some space and repeat the job; what it saved is intact." if is_full else ""
        console.error(f"{prefix}{error}{fix}")
    elif is_out_of_memory(error):
        console.error(
            f"{prefix}Out of memory. Lower hardware.micro_batch_tokens or seq_len, or use a smaller model."
        )
    else:
        traceback.print_exception(error)
        console.error(f"{prefix}{type(error).__name__}: {error}")
