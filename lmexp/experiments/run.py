"""One job, from a resolved config to its result."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from lmexp.checks import UserError
from lmexp.components import bind, build, build_settings, section
from lmexp.experiments.publish import check_publishing, push_result
from lmexp.experiments.user_code import code_fingerprints, import_plugins
from lmexp.runtime import processes
from lmexp.runtime.crowding import giving_way
from lmexp.runtime.gpus import free_gpu
from lmexp.runtime.hardware import Hardware
from lmexp.runtime.threads import thread_limit
from lmexp.tasks import Job, Task
from lmexp.tracking import console, runs, sweeps
from lmexp.tracking.commands import short_path
from lmexp.tracking.experiment import flatten
from lmexp.tracking.launch import Launch
from lmexp.tracking.run import AlreadyFinished, Run, edited_files
from lmexp.tracking.services.hub_push import HubSettings
from lmexp.tracking.services.wandb_run import WandbSettings


def run(config: dict[str, Any], folder: Path, launch: Launch | None = None) -> dict[str, Any]:
    """Run the job in `folder`, or continue it there. Gives the keys of result.json, and "folder".

    The config alone decides the result. `launch` says how the job was started, for the record and for sweeps.
    """
    gpu_claim = (
        free_gpu(folder.parent) if launch and launch.sweep and processes.count() == 1 else nullcontext(0)
    )
    with (
        working_folder_importable(),
        torch.random.fork_rng(devices=[]),
        gpu_claim as gpu,
        ExitStack() as stack,
    ):
        task = build_task(config)
        launch = launch or Launch(task.script)
        if task.script != "train" and processes.count() > 1:
            raise UserError(f"{task.script}.py runs in one process. Start it without torchrun.")
        job = _new_job(task, config, folder, launch, gpu)
        stack.enter_context(thread_limit(job.hardware.threads))
        stack.enter_context(giving_way(torch.get_num_threads()))
        torch.manual_seed(job.settings.seed)
        if not task.keeps_record:
            result = job.run.headline_entry() | task.run(job)
            task.report(job, result)
            return result | {"folder": None}

        hub = build_settings(HubSettings, config, "hub")
        publishes = hub.repo_id and not launch.sweep and not task.pushes_model  # a sweep pushes its winner
        with job.run:
            task.check(job)
            if publishes:
                processes.on_main(lambda: check_publishing(hub, task))
            result = _run_task(task, job)
        if publishes:
            processes.on_main(lambda: push_result(folder, hub))
        return result | {"folder": str(folder)}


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
    hardware = bind(Hardware, section(config, "hardware"), "hardware.")(gpu=gpu, model_size=model_size)
    if hardware.note and (task.needs_model or task.saves_model):
        console.warn(hardware.note)
    hardware.reset_peak_memory()
    code = processes.on_main(lambda: code_fingerprints(config, in_sweep=bool(launch.sweep)))
    if launch.sweep:
        processes.on_main(lambda: _set_aside_if_stale(folder, code))
    run = Run(folder, config, launch, build_settings(WandbSettings, config, "wandb"), code)
    run.headline, run.is_ranked = task.headline, task.is_ranked
    return Job(run, hardware)


def _set_aside_if_stale(folder: Path, code: dict[str, str]) -> None:
    edited = edited_files(runs.read_record(folder), code) if runs.is_run(folder) else []
    if edited and not runs.is_running(folder):
        place = short_path(sweeps.set_aside(folder))
        console.warn(f"{edited[0]} has changed, so this job runs again. The earlier one is now in {place}.")


def _run_task(task: Task, job: Job) -> dict[str, Any]:
    run = job.run
    try:
        result = task.run(job)
        if not run.is_started:  # a task need not start its run if it logs nothing on the way
            run.start({})
        if run.headline and run.headline.name not in dict(flatten(result)):
            raise UserError(
                f"{type(task).__name__}'s headline is {run.headline.name}, which its result lacks."
            )
        result = run.finish(result)
    except AlreadyFinished:
        console.say(f"{run.path} has finished this experiment already.")
        result = runs.read_result(run.folder)
        run.headline = runs.headline_of(result)
        result = run.headline_entry() | result
    task.report(job, result)
    for action in job.after_finish:
        action()
    return result
