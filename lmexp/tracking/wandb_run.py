"""A job's wandb run. It never prompts, and its failures never reach the job."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lmexp.tracking import console, runs, sweeps
from lmexp.tracking.commands import short_path

SPEED_KEYS = ("tokens_per_second", "peak_memory_bytes", "seconds", "micro_batch_tokens")
RANKED_BY_LOWEST = ("validation/loss", "validation/perplexity", "validation/bits_per_byte")
INIT_TIMEOUT = 30


@dataclass(frozen=True)
class WandbSettings:
    project: str = "lmexp"
    entity: str | None = None
    name: str | None = None
    tags: list[str] = field(default_factory=list)
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"


def sectioned(row: dict[str, Any]) -> dict[str, Any]:
    """A row of metrics.jsonl under the names of the dashboard's sections."""
    named = {f"domains/{domain}": loss for domain, loss in row.get("domain_loss", {}).items()}
    for key, value in row.items():
        if key.startswith("val_"):
            named[f"validation/{key.removeprefix('val_')}"] = value
        elif key != "domain_loss":
            section = "" if key == "step" else "speed/" if key in SPEED_KEYS else "train/"
            named[section + key.removeprefix("train_")] = value
    return named


class WandbRun:
    def __init__(self, settings: WandbSettings) -> None:
        self.settings = settings
        self._run: Any = None
        self._warned = False

    def start(self, folder: Path, run_id: str, config: dict[str, Any], name: str, group: str | None) -> None:
        settings = self.settings
        mode = os.environ.get("WANDB_MODE", "auto") if settings.mode == "auto" else settings.mode
        if mode == "disabled":
            return
        with self._guard():
            import wandb

            if group:
                title = sweeps.job_title(folder, runs.read_record(folder)["overrides"])
                name = f"{settings.name} {title}" if settings.name else title
            else:
                name = settings.name or name
            quiet = wandb.Settings(silent=True, console="off", init_timeout=INIT_TIMEOUT)
            wandb.setup(quiet)
            options: dict[str, Any] = {
                "dir": folder, "id": run_id, "config": config, "settings": quiet, "reinit": "create_new",
                "project": settings.project, "entity": settings.entity, "tags": settings.tags,
                "name": name, "group": group, "job_type": config["task"]["name"],
            }  # fmt: skip
            if mode != "offline":
                with self._guard():
                    if wandb.login(prompt=False, verify=False):
                        self._run = wandb.init(mode="online", resume="allow", **options)
                        console.say(f"wandb: {self._run.url}")
                    elif mode == "online":
                        console.warn("wandb has no key, so this run is logged offline. Run `wandb login`.")
            if self._run is None:
                self._run = wandb.init(mode="offline", **options)
                saved = shlex.quote(short_path(Path(self._run.dir).parent))
                console.say(f"wandb is offline. To upload this run: wandb sync {saved}")
            # wandb's own step cannot go back, as a continued run's does.
            self._run.define_metric("*", step_metric="step")
            for best in RANKED_BY_LOWEST:
                self._run.define_metric(best, step_metric="step", summary="min")

    def log(self, row: dict[str, Any]) -> None:
        if self._run:
            with self._guard():
                self._run.log(sectioned(row))

    def table(
        self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], step: int | None
    ) -> None:
        if self._run:
            with self._guard():
                import wandb

                table = wandb.Table(
                    columns=list(columns), data=[list(row) for row in rows], allow_mixed_types=True
                )
                self._run.log({name: table} | ({} if step is None else {"step": step}))

    def finish(self, summary: dict[str, Any], succeeded: bool) -> None:
        if self._run:
            with self._guard():
                self._run.summary.update(
                    {key: value for key, value in summary.items() if not isinstance(value, list)}
                )
            with self._guard():
                self._run.finish(exit_code=0 if succeeded else 1)
            self._run = None

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                text = str(error).partition("\n")[0]
                console.warn(
                    f"wandb failed ({type(error).__name__}: {text}). The job goes on; its folder has all metrics."
                )
            self._warned = True
