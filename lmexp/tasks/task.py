"""The contract of a `task=`."""

from collections.abc import Collection
from typing import Any, ClassVar, Literal

from lmexp.models.formats.adapter_base import model_fingerprint
from lmexp.models.formats.locate import locate
from lmexp.tasks.job import Job
from lmexp.tracking.metric import Metric


class Task:
    """A subclass has `run`. The keys of its YAML file are its constructor's arguments."""

    script: ClassVar[str] = "evaluate"  # train, evaluate or quantize
    headline: ClassVar[Metric | None] = None  # the number of its result that sweeps and comparisons judge by
    needs_model: ClassVar[bool] = True  # a saved one, by default the best of the newest training
    saves_model: ClassVar[bool] = False  # which hub.repo_id can push
    pushes_model: ClassVar[bool] = False  # to hub.repo_id, as its own work
    is_ranked: ClassVar[bool] = True  # false for a task that is no experiment, such as an upload
    keeps_record: ClassVar[bool] = True  # false for one that needs no folder, such as a list of runs
    is_quiet_in_sweeps: ClassVar[bool] = False  # a sweep's job then prints one line, with its headline

    @property
    def reads_data(self) -> Literal["any", "chat"] | None:
        """With a saved model and no `data=`, it gets the data that the model was trained on."""
        return "any"

    def settle(self, config: dict[str, Any], unset: Collection[str]) -> dict[str, Any]:
        """Top-level keys to replace before the job starts. `unset` has "lr" and "model" if nobody chose them."""
        return {}

    def unused_keys(self, config: dict[str, Any]) -> dict[str, str]:
        """Keys that would have no effect with this config, each with the reason. Typing one gets a warning."""
        return {}

    def fingerprints(self, job: Job) -> dict[str, str]:
        """By name, of what the task reads besides its model and its data. No result is reused once one changes."""
        return {}

    def all_fingerprints(self, job: Job) -> dict[str, str]:
        """Those, and the ones that lmexp takes itself."""
        model = {"model": model_fingerprint(locate(str(job.model.path)))} if self.needs_model else {}
        return model | self.fingerprints(job)

    def check(self, job: Job) -> None:
        """Refuse wrong settings, before any long work."""

    def run(self, job: Job) -> dict[str, Any]:
        """Do the work, and give the keys of result.json."""
        raise NotImplementedError

    def report(self, job: Job, result: dict[str, Any]) -> None:
        """Show the result once it is saved, or when the folder turns out to hold it already."""
