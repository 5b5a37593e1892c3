"""`task=push`: a saved model to the Hub, as after an upload that failed."""

from dataclasses import dataclass
from typing import Any

from lmexp.components import build_settings
from lmexp.models.formats.locate import locate
from lmexp.models.formats.weights import weight_files
from lmexp.tasks.job import Job
from lmexp.tasks.task import Task
from lmexp.tracking.metric import Metric
from lmexp.tracking.services.hub_push import HubSettings, check_access, push_model


@dataclass(frozen=True)
class Push(Task):
    headline = Metric("url", higher_is_better=True)
    reads_data = None
    is_ranked = False
    pushes_model = True

    def run(self, job: Job) -> dict[str, Any]:
        # Not job.model.folder, which would want a plugin's class imported only to copy its files.
        hub = build_settings(HubSettings, job.config, "hub")
        folder = locate(str(job.model.path))
        weight_files(folder)
        check_access(hub)
        job.run.start({})
        return {"url": push_model(folder, hub)}
