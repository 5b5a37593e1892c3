"""`hub.repo_id=` around a job: access is checked before the work, and the model is pushed after it."""

from pathlib import Path

from lmexp.checks import UserError
from lmexp.components import bind
from lmexp.experiments.sweep import Sweep
from lmexp.tasks import Task
from lmexp.tracking import runs
from lmexp.tracking.commands import short_path
from lmexp.tracking.services.hub_push import HubSettings, check_access, push_model


def check_publishing(hub: HubSettings, task: Task | type[Task]) -> None:
    if not task.saves_model:
        raise UserError(
            "hub.repo_id: this task makes no model. Push a saved one with evaluate.py task=push, without -m."
        )
    check_access(hub)


def push_result(run: Path, hub: HubSettings) -> None:
    if (model := runs.model_of(run)) is None:
        raise UserError(f"hub.repo_id: {short_path(run)} saved no model, so nothing was pushed.")
    push_model(model, hub)


def push_winner(model: Path, sweep: Sweep) -> None:
    if sweep.hub.get("repo_id"):
        push_model(model, bind(HubSettings, sweep.hub, "hub.")())
