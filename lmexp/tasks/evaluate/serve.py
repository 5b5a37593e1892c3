"""`task=serve`: the model behind OpenAI's protocol, and a page to chat with it."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from lmexp.checks import Count, UserError
from lmexp.inference.engine import InferenceEngine, warm_up
from lmexp.inference.sampling import Sampling
from lmexp.models.sources import Pretrained
from lmexp.tasks.job import Job
from lmexp.tasks.task import Task
from lmexp.tracking import console
from lmexp.tracking.commands import short_path


@dataclass(frozen=True)
class Serve(Task):
    host: str
    port: Annotated[int, Field(ge=0, le=65535)]
    max_new_tokens: Count
    temperature: float
    top_p: float | None
    top_k: int | None
    min_p: float | None = None
    repetition_penalty: float | None = None
    system: str | None = None
    baseline: str | None = None
    draft: str | None = None
    draft_length: Count = 3

    keeps_record = False
    is_ranked = False
    reads_data = None
    location_keys = ("baseline", "draft")

    def run(self, job: Job) -> dict[str, Any]:
        # Here, since no other task needs the web libraries.
        from lmexp.serving.access import KEY_VARIABLE, is_loopback
        from lmexp.serving.scheduler import Scheduler
        from lmexp.serving.served import Served
        from lmexp.serving.server import listen, url_of, web_server

        sampling = Sampling.of(self.temperature, self.top_p, self.top_k, self.repetition_penalty, self.min_p)
        key = os.environ.get(KEY_VARIABLE, "").strip() or None
        if not (key or is_loopback(self.host)):
            raise UserError(
                f"task.host={self.host} lets other machines in, so it needs a key. "
                f"Set the environment variable {KEY_VARIABLE} to a long secret."
            )
        if job.run.launch.sweep:
            raise UserError(
                "task=serve runs until it is stopped, so it cannot be swept. For two models, use task.baseline."
            )
        with listen(self.host, self.port) as listener:
            engines = self._engines(job)
            for engine in engines.values():
                warm_up(engine, engine.tokenizer.start_id, sampling)
            models = [Served(*each, sampling, self.max_new_tokens, self.system) for each in engines.items()]
            scheduler, url = Scheduler(models), url_of(listener)
            with web_server(scheduler, listener, key), suppress(KeyboardInterrupt):
                facts = {"chat page": f"{url}/", "API": f"{url}/v1", "models": ", ".join(engines)}
                facts["key"] = f"that of {KEY_VARIABLE}" if key else "none"
                console.facts("Serving. Ctrl-C stops it.", facts)
                scheduler.run()
        return {"url": url}

    def _engines(self, job: Job) -> dict[str, InferenceEngine]:
        engines = {_name_of(job.model): job.engine(self.draft, self.draft_length)}
        if self.baseline:
            baseline = Pretrained(self.baseline)
            name = _name_of(baseline)
            engines[f"{name} (baseline)" if name in engines else name] = job.engine_of(baseline)
        return engines


def _name_of(model: Pretrained) -> str:
    """A Hub id, or a folder as seen from here. Clients need not learn where else one lies."""
    path = Path(str(model.path))
    shown = short_path(path)
    return "/".join(path.parts[-2:]) if Path(shown).is_absolute() else shown
