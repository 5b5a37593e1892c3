"""A job's wandb run. It never prompts, and its failures never reach the job."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from lmexp.checks import first_line
from lmexp.tracking import console, runs, sweeps
from lmexp.tracking.commands import quoted, short_path

SPEED_KEYS = ("tokens_per_second", "peak_memory_bytes", "seconds", "mfu", "micro_batch_tokens")
RANKED_BY_LOWEST = ("validation/loss", "validation/perplexity", "validation/bits_per_byte")
# The summary has the minimum of each.
LOSSES = (*RANKED_BY_LOWEST, "validation/kl", "train/loss", "domains/*")
TIMEOUTS = {"init_timeout": 30, "finish_timeout": 60}  # seconds; without the second, wandb waits for ever

_unreachable: set[str | None] = set()  # servers; the next jobs of a sweep do not wait for one again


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
    for index, block in enumerate(row.get("layers", ())):
        named |= {f"layers/{name}/{index}": value for name, value in block.items() if value is not None}
    for key, value in row.items():
        if key.startswith("val_"):
            named[f"validation/{key.removeprefix('val_')}"] = value
        elif key == "step":
            named[key] = value
        elif key not in ("domain_loss", "layers"):
            section = "speed" if key in SPEED_KEYS else "train"
            named[f"{section}/{key.removeprefix('train_')}"] = value
    return named


class WandbRun:
    def __init__(self, settings: WandbSettings) -> None:
        self.settings = settings
        self._run: Any = None
        self._warned = False
        self._defined: set[str] = set()

    def start(self, folder: Path, run_id: str, config: dict[str, Any], name: str, group: str | None) -> None:
        mode = os.environ.get("WANDB_MODE", "auto") if self.settings.mode == "auto" else self.settings.mode
        if mode == "disabled":
            return
        with self._guard():
            options = self._options(folder, run_id, config, name, group)
            if mode not in ("offline", "dryrun"):
                self._run = self._online(options, is_asked_for=mode == "online")
            if self._run is None:
                self._run = self._offline(options)
            if group:
                self._say_where_the_sweep_is(folder)
            # wandb's own step cannot go back, as a continued run's does.
            self._run.define_metric("*", step_metric="step")

    def _say_where_the_sweep_is(self, folder: Path) -> None:
        """Once for all its jobs, which are quiet."""
        if not self._run.offline:
            console.note(f"wandb: {self._run.project_url}")
        elif Path(self._run.dir).is_relative_to(folder):
            sweep = quoted([short_path(folder.parent)])
            console.note(f"wandb is offline. To upload the sweep: wandb sync {sweep}/*/wandb/offline-run-*")

    def _options(
        self, folder: Path, run_id: str, config: dict[str, Any], name: str, group: str | None
    ) -> dict[str, Any]:
        """lmexp's settings outrank wandb's variables, and those outrank what lmexp would choose."""
        import wandb

        settings, variable = self.settings, os.environ.get
        given_name = settings.name or variable("WANDB_NAME")
        if group:
            title = sweeps.job_title(folder, runs.read_record(folder)["overrides"])
            name = f"{given_name} {title}" if given_name else title
        else:
            name = given_name or name
        timeouts: dict[str, Any] = {
            key: float(variable(f"WANDB_{key.upper()}", seconds)) for key, seconds in TIMEOUTS.items()
        }
        return {
            "id": run_id,
            "config": config,
            "project": settings.project,
            "entity": settings.entity,
            "name": name,
            "tags": settings.tags or None,
            "group": variable("WANDB_RUN_GROUP") or group,
            "job_type": variable("WANDB_JOB_TYPE") or config["task"]["name"],
            "dir": variable("WANDB_DIR") or folder,
            "resume": "allow",  # offline too, or syncing a continued run would overwrite its first part
            "reinit": "create_new",
            "settings": wandb.Settings(silent=True, console="off", **timeouts),
        }

    def _online(self, options: dict[str, Any], is_asked_for: bool) -> Any:
        import wandb

        server = os.environ.get("WANDB_BASE_URL")
        if server in _unreachable:
            return None
        try:
            wandb.setup(options["settings"])
            if not wandb.login(prompt=False, verify=False):
                if is_asked_for:
                    console.warn("wandb has no key, so this run is logged offline. Run `wandb login`.")
                return None
            run = wandb.init(mode="online", **options)
        except Exception as error:
            console.warn(f"wandb cannot log online ({_reason(error)}), so this run is logged offline.")
            if re.search("timed out|deadline exceeded", str(error), re.IGNORECASE):
                _unreachable.add(server)
            wandb.teardown()  # which frees the run's id
            return None
        console.say(f"wandb: {run.url}")
        return run

    def _offline(self, options: dict[str, Any]) -> Any:
        import wandb

        wandb.setup(options["settings"])
        run = wandb.init(mode="offline", **options)
        # A part that starts in the same second as the one before has a number after the id.
        parts = sorted(Path(run.dir).parents[1].glob(f"offline-run-*-{run.id}*"))
        commands = (quoted(["wandb", "sync", short_path(part)]) for part in parts)  # one after the other
        console.say(f"wandb is offline. To upload this run: {' && '.join(commands)}")
        return run

    def recall(self, rows: list[dict[str, Any]]) -> None:
        """Log the lowest of each loss again, since a continued run's minima start afresh."""
        if not self._run:
            return
        history = [sectioned(row) for row in rows]
        lowest: dict[int, dict[str, Any]] = {}
        for key in {key for row in history for key in row if _is_loss(key)}:
            if values := [(row[key], row["step"]) for row in history if row.get(key) is not None]:
                value, step = min(values)
                lowest.setdefault(step, {"step": step})[key] = value
        for step in sorted(lowest):
            with self._guard():
                self._log(lowest[step])

    def log(self, row: dict[str, Any]) -> None:
        if self._run:
            with self._guard():
                self._log(sectioned(row))

    def table(
        self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], step: int | None
    ) -> None:
        if self._run:
            with self._guard():
                import wandb

                data = [list(row) for row in rows]
                table = wandb.Table(columns=list(columns), data=data, allow_mixed_types=True)
                self._run.log({name: table} | ({} if step is None else {"step": step}))

    def image(self, name: str, png: bytes) -> None:
        if self._run:
            with self._guard():
                import wandb
                from PIL import Image

                self._run.log({name: wandb.Image(Image.open(io.BytesIO(png)))})

    def finish(self, summary: dict[str, Any], succeeded: bool) -> None:
        if self._run:
            with self._guard():
                kept = {key: value for key, value in summary.items() if not isinstance(value, list)}
                self._run.summary.update(kept)
            with self._guard():
                self._run.finish(exit_code=0 if succeeded else 1)
            self._run = None

    def _log(self, named: dict[str, Any]) -> None:
        # Each loss by its name: of two patterns that match a key, wandb takes either.
        for key in filter(_is_loss, named.keys() - self._defined):
            self._run.define_metric(key, step_metric="step", summary="min")
            self._defined.add(key)
        self._run.log(named)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                console.warn(f"wandb failed ({_reason(error)}). The job goes on; its folder has all metrics.")
            self._warned = True


def _is_loss(key: str) -> bool:
    is_pattern = "*" in key  # wandb would take such a domain's name for one
    return not is_pattern and any(fnmatchcase(key, loss) for loss in LOSSES)


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
