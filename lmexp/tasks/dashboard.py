"""`task=dashboard`: save a wandb workspace that is laid out for lmexp's metrics."""

from dataclasses import dataclass
from typing import Any, ClassVar

from lmexp.tasks.model_job import ModelJob
from lmexp.tracking import console
from lmexp.tracking.workspace import require_login, save_workspace


@dataclass(frozen=True)
class Dashboard:
    title: str

    script: ClassVar = "evaluate"
    needs_model: ClassVar = False
    headline: ClassVar = "url"

    def __call__(self, job: ModelJob) -> dict[str, Any]:
        require_login()
        job.run.start({})  # its wandb run also creates the project, which a workspace needs
        url = save_workspace(job.run.wandb.settings, self.title)
        console.say(f"Workspace: {url}")
        return job.run.finish({"url": url})
