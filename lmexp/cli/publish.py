"""`hub.repo_id=` around a job: access is checked before the work, and the model is pushed after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lmexp.checks import UserError
from lmexp.cli.build import bind
from lmexp.runtime import processes
from lmexp.tracking import runs
from lmexp.tracking.experiment import override_key
from lmexp.tracking.hub_push import HubSettings, check_access, push_model
from lmexp.tracking.run import Run


def hub_settings(node: dict[str, Any]) -> HubSettings:
    return bind(HubSettings, node, "hub.")()


def check_publishing(node: dict[str, Any], script: str, task: str | None) -> None:
    if script == "evaluate" or task == "prepare":
        raise UserError(
            "hub.repo_id: this task makes no model. Push a saved one with evaluate.py task=push, without -m."
        )
    check_access(hub_settings(node))


@contextmanager
def publishing(run: Run) -> Iterator[None]:
    """A sweep pushes its winner in place of each job, and task=push does its own pushing."""
    node, task = run.config["hub"], run.config["task"]["name"]
    hub = hub_settings(node)
    resumed_job = runs.is_run(run.folder) and runs.read_record(run.folder)["sweep"]
    typed = "hub.repo_id" in map(override_key, run.launch.overrides)
    wanted = hub.repo_id and not run.launch.sweep and task != "push" and (typed or not resumed_job)
    if wanted:
        processes.on_main(lambda: check_publishing(node, run.launch.script, task))
    yield
    if wanted:
        processes.on_main(lambda: _push_result(run, hub))


def _push_result(run: Run, hub: HubSettings) -> None:
    if (model := runs.model_of(run.folder)) is None:
        raise UserError(f"hub.repo_id: {run.path} saved no model, so nothing was pushed.")
    push_model(model, hub)
