"""`task=dashboard`: save a wandb workspace that is laid out for lmexp's metrics."""

from dataclasses import dataclass
from typing import Any

from lmexp.components import build_settings
from lmexp.tasks.job import Job
from lmexp.tasks.task import Task
from lmexp.tracking import console
from lmexp.tracking.metric import Metric
from lmexp.tracking.services.wandb_run import WandbSettings
from lmexp.tracking.services.workspace import require_login, save_workspace


@dataclass(frozen=True)
class Dashboard(Task):
    title: str

    headline = Metric("url", higher_is_better=True)
    needs_model = False
    is_ranked = False

    def run(self, job: Job) -> dict[str, Any]:
        require_login()
        job.run.start({})  # its wandb run also creates the project, which a workspace needs
        url = save_workspace(build_settings(WandbSettings, job.config, "wandb"), self.title)
        console.say(f"Workspace: {url}")
        return {"url": url}
