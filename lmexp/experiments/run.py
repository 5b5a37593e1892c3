"""One job, from a resolved config to its result."""

import math
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from lmexp.checks import UserError
from lmexp.components import bind, build, build_settings, section
from lmexp.experiments.inputs import declared_inputs
from lmexp.experiments.publish import check_publishing, push_result
from lmexp.runtime import processes
from lmexp.runtime.crowding import giving_way
from lmexp.runtime.gpus import free_gpu
from lmexp.runtime.hardware import Hardware
from lmexp.runtime.signals import STOP_SIGNALS, handled_by, interrupt
from lmexp.runtime.threads import thread_count
from lmexp.tasks import Job, Task
from lmexp.tracking import console, runs, sweeps
from lmexp.tracking.commands import short_path
from lmexp.tracking.inputs import Inputs, differences
from lmexp.tracking.keys import flatten
from lmexp.tracking.launch import Launch
from lmexp.tracking.run import AlreadyFinished, Run, Tracker
from lmexp.tracking.services.hub_push import HubSettings
from lmexp.tracking.services.wandb_run import WandbRun, WandbSettings
from lmexp.tracking.user_code import edited_since_import, import_plugins


def run(config: dict[str, Any], folder: Path, launch: Launch | None = None) -> dict[str, Any]:
    """Run the job in `folder`, or continue it there. Gives the keys of result.json, and "folder".

    The config alone decides the result. `launch` says how the job was started, for the record and for sweeps.
    """
    with working_folder_importable(), torch.random.fork_rng(devices=[]), ExitStack() as stack:
        shares_machine = launch and launch.sweep and processes.count() == 1
        gpu = stack.enter_context(free_gpu(folder.parent)) if shares_machine else 0
        task = build_task(config)
        launch = launch or Launch(task.script)
        if task.script != "train" and processes.count() > 1:
            raise UserError(f"{task.script}.py runs in one process. Start it without torchrun.")
        job = _new_job(task, config, folder, launch, gpu)
        stack.enter_context(thread_count(job.hardware.threads))
        stack.enter_context(giving_way(torch.get_num_threads()))
        torch.manual_seed(job.settings.seed)
        if not task.keeps_record:
            result = job.run.headline_entry() | task.run(job)
            task.report(job, result)
            return result | {"folder": None}

        hub = build_settings(HubSettings, config, "hub")
        publishes = hub.repo_id and not launch.sweep and not task.pushes_model  # a sweep pushes its winner
        # A signal that would kill the process ends the job as Ctrl-C does, so that its result says so.
        deadly = [number for number in STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
        is_quiet = bool(launch.sweep) and task.is_quiet_in_sweeps
        with handled_by(interrupt, deadly), job.run, console.quiet(is_quiet):
            task.check(job)
            if publishes:
                processes.on_main(lambda: check_publishing(hub, task))
            result = _run_task(task, job)
        if is_quiet and (headline := job.run.headline):
            value = console.cell(dict(flatten(result))[headline.name])
            console.say(f"{headline.name} {value}  {job.run.path}")
        if publishes:
            processes.on_main(lambda: push_result(folder, hub))
        return result | {"folder": str(folder)}


def current_inputs(config: dict[str, Any], folder: Path) -> Inputs:
    """What this job would depend on if it started now. Nothing is written to its folder."""
    task, job = idle_job(config, folder)
    task.check(job)
    job.run.inputs.fingerprints |= task.all_fingerprints(job)
    return job.run.inputs


def idle_job(config: dict[str, Any], folder: Path) -> tuple[Task, Job]:
    """One that is only asked questions, and never started."""
    task, inputs = build_task(config), declared_inputs(config)
    return task, Job(Run(folder, inputs, Launch(task.script), WandbRun(WandbSettings())), Hardware("cpu"))


@contextmanager
def sweep_tracker(config: dict[str, Any], sweep: Path, name: str) -> Iterator[Tracker]:
    """A wandb run for what a search concludes. `config` is that of one of its jobs."""
    tracker = WandbRun(build_settings(WandbSettings, config, "wandb"))
    tracker.start(sweep, secrets.token_hex(6), {"task": {"name": name}}, f"{sweep.name} {name}", None)
    try:
        yield tracker
    finally:
        tracker.finish({}, succeeded=True)


def build_task(config: dict[str, Any]) -> Task:
    import_plugins(config)
    node = {key: value for key, value in section(config, "task").items() if key != "name"}
    task = build(node, "task")
    if not isinstance(task, Task):
        raise UserError(f"task._target_: {node['_target_']} should be a subclass of lmexp.tasks.Task.")
    return task


@contextmanager
def working_folder_importable() -> Iterator[None]:
    """For the user's modules. An installed script does not have the working folder on its path."""
    folder = str(Path.cwd())
    is_added = folder not in sys.path
    if is_added:
        sys.path.append(folder)
    try:
        yield
    finally:
        if is_added:
            sys.path.remove(folder)


def _new_job(task: Task, config: dict[str, Any], folder: Path, launch: Launch, gpu: int) -> Job:
    sizes: list[Any] = [dict(flatten(config)).get(f"model.{key}") for key in ("dim", "num_layers")]
    model_size = math.prod(sizes) if all(isinstance(size, int) for size in sizes) else None
    if "size.depth" in dict(flatten(config)):
        model_size = 0  # a CPU's precision must not change along a ladder
    hardware = bind(Hardware, section(config, "hardware"), "hardware.")(gpu=gpu, model_size=model_size)
    if hardware.note and (task.needs_model or task.saves_model):
        console.warn(hardware.note)
    hardware.reset_peak_memory()
    inputs = processes.on_main(lambda: _checked_inputs(config, launch))
    inputs.precision = hardware.precision
    if launch.sweep:
        processes.on_main(lambda: _set_aside_if_edited(folder, inputs))
    run = Run(folder, inputs, launch, WandbRun(build_settings(WandbSettings, config, "wandb")))
    run.headline, run.is_ranked = task.headline, task.is_ranked
    return Job(run, hardware)


def _checked_inputs(config: dict[str, Any], launch: Launch) -> Inputs:
    inputs = declared_inputs(config)
    for file in edited_since_import(inputs.code):
        if not launch.sweep:
            raise UserError(
                f"{file} has changed since Python imported it. Restart Python, or reload the module."
            )
        console.warn(f"{file} has changed. The sweep goes on with the version that it started with.")
    return inputs


def _set_aside_if_edited(folder: Path, inputs: Inputs) -> None:
    if not runs.is_run(folder) or runs.is_running(folder):
        return
    if edited := [each.name for each in differences(runs.read_inputs(folder), inputs) if each.kind == "code"]:
        place = short_path(sweeps.set_aside(folder))
        console.warn(f"{edited[0]} has changed, so this job runs again. The earlier one is now in {place}.")


def _run_task(task: Task, job: Job) -> dict[str, Any]:
    run = job.run
    try:
        result = task.run(job)
        if not run.is_started:  # a task need not start its run if it logs nothing on the way
            run.start_afresh(processes.on_main(lambda: task.all_fingerprints(job)))
        if run.headline and run.headline.name not in dict(flatten(result)):
            raise UserError(
                f"{type(task).__name__}'s headline is {run.headline.name}, which its result lacks."
            )
        result = run.finish(result)
    except AlreadyFinished:
        console.note(f"{run.path} has finished this experiment already.")
        result = runs.read_result(run.folder)
        run.headline = runs.headline_of(result)
        result = run.headline_entry() | result
    task.report(job, result)
    for action in job.after_finish:
        action()
    return result
