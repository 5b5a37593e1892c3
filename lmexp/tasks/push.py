"""`task=push`: a saved model to the Hub, as after an upload that failed."""

from dataclasses import dataclass
from typing import Any, ClassVar

from lmexp.models.locate import locate
from lmexp.models.weights import weight_files
from lmexp.tasks.model_job import ModelJob
from lmexp.tracking.hub_push import HubSettings, check_access, push_model


@dataclass(frozen=True)
class Push:
    script: ClassVar = "evaluate"
    reads_data: ClassVar = None
    headline: ClassVar = "url"

    def __call__(self, job: ModelJob) -> dict[str, Any]:
        # Not job.model.folder, which would want a plugin's class imported only to copy its files.
        hub, folder = HubSettings(**job.run.config["hub"]), locate(str(job.model.path))
        weight_files(folder)
        check_access(hub)
        job.run.start({})
        return job.run.finish({"url": push_model(folder, hub)})
