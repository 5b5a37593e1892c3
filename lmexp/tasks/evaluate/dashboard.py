"""`task=dashboard`: save a wandb workspace that is laid out for lmexp's metrics."""

from dataclasses import dataclass
from typing import Any

from lmexp.tasks.job import Job
from lmexp.tasks.task import Task
from lmexp.tracking import console
from lmexp.tracking.metric import Metric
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
        url = save_workspace(job.run.wandb.settings, self.title)
        console.say(f"Workspace: {url}")
        return {"url": url}
