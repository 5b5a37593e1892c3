"""A job's folder and wandb run. Only the first process of a torchrun job writes."""

import json
import os
import platform
import secrets
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol, Self

import torch
import yaml
from filelock import Timeout

from lmexp import __version__
from lmexp.checks import Diverged, UserError
from lmexp.runtime import processes
from lmexp.runtime.files import recover, to_json, write_json, write_text
from lmexp.tracking import console, runs
from lmexp.tracking.commands import override, short_path
from lmexp.tracking.inputs import Difference, Inputs, differences
from lmexp.tracking.keys import LENGTH_KEYS, changeable_keys
from lmexp.tracking.launch import Launch
from lmexp.tracking.metric import Metric

# A folder that is no run, but holds one of these, is refused.
OWN_NAMES = (
    "config.yaml", "result.json", "metrics.jsonl", "best", "final", "model", "checkpoints", "journal",
    "predictions.jsonl", "benchmark_answers.jsonl", "sweep.json",
)  # fmt: skip
SHOWN_DIFFERENCES = 8
MENDABLE_CODE = (
    "mendable_code"  # in a failed result: the files at fault, which the run may continue with edited
)


class AlreadyFinished(Exception):
    """Ends a job whose folder holds its result, from the same settings, inputs and code."""


class Tracker(Protocol):
    """Where a run's numbers go besides its folder. services/wandb_run.py has the one for wandb."""

    def start(
        self, folder: Path, run_id: str, config: dict[str, Any], name: str, group: str | None
    ) -> None: ...
    def recall(self, rows: list[dict[str, Any]]) -> None: ...
    def log(self, row: dict[str, Any]) -> None: ...
    def table(self, name: str, columns: Sequence[str], rows: Sequence[Any], step: int | None) -> None: ...
    def image(self, name: str, png: bytes) -> None: ...
    def finish(self, summary: dict[str, Any], succeeded: bool) -> None: ...


class Run:
    """Entering claims the folder. It is written to only from `start` on, so a refused job changes nothing."""

    def __init__(self, folder: Path, inputs: Inputs, launch: Launch, wandb: Tracker) -> None:
        self.folder, self.launch, self.wandb = folder, launch, wandb
        self.inputs = inputs  # the task adds the fingerprints of what it reads
        self.config = inputs.config
        self.headline: Metric | None = None
        self.is_ranked = True  # whether comparisons take it in
        self.record: dict[str, Any] = {}  # run.json
        self.so_far: dict[str, Any] = {}  # the result, should the job end early
        self.is_started = False
        self._lock = runs.lock_of(folder)

    def __enter__(self) -> Self:
        self.record = processes.on_main(self._claim)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None and self.is_started and processes.is_main():
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            with suppress(OSError):  # the error may be a full disk
                write_failure(
                    self.folder, self.config, error, self.headline_entry() | self.so_far | {"status": status}
                )
            self.wandb.finish({"status": status}, succeeded=False)
        if self._lock.is_locked and not self.record:
            with suppress(PermissionError):  # Windows deletes no open file, and there the release deletes it
                (self.folder / ".lock").unlink(missing_ok=True)
        self._lock.release()

    @property
    def path(self) -> str:
        """The folder as a user would type it."""
        return short_path(self.folder)

    def skip_if_finished(self, fingerprints: dict[str, str], steps: int | None = None) -> None:
        """End the job here if the folder has finished this experiment. Changed inputs are refused."""
        self.inputs.fingerprints |= fingerprints
        if processes.on_main(lambda: self._is_finished(steps)):
            with suppress(OSError):
                (self.folder / "run.json").touch()  # its date tells a sweep which jobs have today's inputs
            raise AlreadyFinished

    def start(self, fingerprints: dict[str, str], steps: int | None = None) -> None:
        """`fingerprints` identify the inputs, such as the data; `steps` is the length of training."""
        if self.launch.sweep and fingerprints:
            self.skip_if_finished(fingerprints, steps)
        self.inputs.fingerprints |= fingerprints
        self.record = processes.on_main(lambda: self._start(steps))
        self.is_started = True

    def start_afresh(self, fingerprints: dict[str, str]) -> None:
        """For a job that has done all its work again, so that nothing of an earlier one in the folder counts."""
        self.record = {}
        self.start(fingerprints)

    def rewind(self, step: int) -> None:
        """Forget the metrics after `step`, and a line that a kill cut short."""
        if not processes.is_main():
            return
        file = self.folder / "metrics.jsonl"
        whole_lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        kept = []
        for line in whole_lines:
            with suppress(ValueError):  # a power cut can leave anything
                if json.loads(line)["step"] <= step:
                    kept.append(line.decode() + "\n")
        write_text(file, "".join(kept))
        self.wandb.recall(list(map(json.loads, kept)))

    def log(self, row: dict[str, Any]) -> None:
        if processes.is_main():
            with (self.folder / "metrics.jsonl").open("a", encoding="utf-8", newline="\n") as file:
                file.write(to_json(row) + "\n")
            self.wandb.log(row)

    def sync_metrics(self) -> None:
        if processes.is_main():
            with (self.folder / "metrics.jsonl").open("ab") as file:
                os.fsync(file.fileno())

    def finish(self, result: dict[str, Any]) -> dict[str, Any]:
        result = {"status": "finished", **_provenance(self.config), **self.headline_entry(), **result}
        if processes.is_main():
            write_json(self.folder / "result.json", result)
            self.wandb.finish(result, succeeded=True)
        self.is_started = False
        return result

    def headline_entry(self) -> dict[str, Any]:
        return {"headline": asdict(self.headline)} if self.headline else {}

    def _claim(self) -> dict[str, Any]:
        self._check_folder()
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(
                f"Another job is running in {self.path}. Wait for it, or use another folder."
            ) from None
        return self._check_folder()  # again, since that job may have come and gone

    def _check_folder(self) -> dict[str, Any]:
        """Refuse a folder that holds something else. Gives the record of the run in it, if there is one."""
        if runs.is_run(self.folder):
            self._check_inputs()
            return runs.read_record(self.folder)
        taken = [name for name in OWN_NAMES if (self.folder / name).exists()]
        if self.launch.sweep and "result.json" in taken:
            taken.remove("result.json")  # the note of a job that failed before it began
        was_killed_at_start = taken == ["config.yaml"] and (self.folder / ".lock").exists()
        if taken and not was_killed_at_start:
            raise UserError(
                f"{self.path} is not a run, but holds {taken[0]}, which a run would replace. Use another folder."
            )
        return {}

    def _check_inputs(self) -> list[Difference]:
        """Refuse another experiment than the folder's. Gives the differences that a run may continue with."""
        found = differences(runs.read_inputs(self.folder), self.inputs)
        settings = [each for each in found if each.kind == "setting"]
        if fixed := [each for each in settings if each.name not in changeable_keys(self.config)]:
            raise self._other_experiment(fixed, "Start a new run in another folder")
        if settings and not self.config.get("resume"):
            raise self._other_experiment(settings, f"To train it longer, use {override('resume', self.path)}")
        mendable = runs.read_result(self.folder).get(MENDABLE_CODE, [])
        for each in found:
            if each.kind in ("code", "content") and each.name not in mendable:
                raise changed_input_error(each, self.folder)
        return found

    def _other_experiment(self, changed: list[Difference], fix: str) -> UserError:
        items = [f"{each.name} ({each.old} there, {each.new} here)" for each in changed]
        shown = ", ".join(items[:SHOWN_DIFFERENCES])
        if len(items) > SHOWN_DIFFERENCES:
            shown += f" and {len(items) - SHOWN_DIFFERENCES} more"
        return UserError(f"{self.path} holds another experiment: {shown}. {fix}.")

    def _is_finished(self, steps: int | None) -> bool:
        if not self.record:
            return False
        changed = self._check_inputs()
        if steps is not None and steps != self.record["steps"]:
            self._check_new_length(steps)
            return False
        if runs.read_result(self.folder).get("status") != "finished":
            return False
        if rounding := [each for each in changed if each.kind == "rounding"]:
            raise self._other_experiment(rounding, "It has finished, so start a new run in another folder")
        return all(each.name in LENGTH_KEYS for each in changed)

    def _check_new_length(self, steps: int) -> None:
        result, before = runs.read_result(self.folder), self.record["steps"]
        finished = result.get("status") == "finished"
        length = "/".join(LENGTH_KEYS)
        saved = runs.checkpoints(self.folder)
        # You can shorten an extended run, down to its newest checkpoint.
        can_shorten = not finished and self.record["earlier_lengths"] and steps > max(saved, default=0)
        if steps < before and not can_shorten:
            raise UserError(f"{length}: {self.path} is {before} steps long, and cannot shrink to {steps}.")
        if finished and result.get("stopped_early"):
            raise UserError(f"{length}: {self.path} stopped early, so more steps would change nothing.")
        if finished and not saved:
            raise UserError(
                f"{length}: {self.path} kept no checkpoint to grow from. "
                f"Start from its weights with model=pretrained {override('model.path', self.path)}"
            )

    def _start(self, steps: int | None) -> dict[str, Any]:
        self._is_finished(steps)  # for its refusals
        recover(self.folder)
        if self.record:
            record = self._continued_record(steps)
        else:
            record = {
                "format_version": runs.FORMAT_VERSION,
                **asdict(self.launch),
                **self.inputs.to_record(),
                "wandb_id": secrets.token_hex(6),
                "steps": steps,
                "earlier_lengths": [],
                "ranked": self.is_ranked,
            }
        # In this order: a kill in between must leave neither a stale result nor a run without its config.
        (self.folder / "result.json").unlink(missing_ok=True)
        config = self.config | ({"resume": None} if "resume" in self.config else {})
        write_text(self.folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        write_json(self.folder / "run.json", record)
        console.say(f"Run folder: {self.path}")
        self.wandb.start(self.folder, record["wandb_id"], config, self.folder.name, record["sweep"])
        return record

    def _continued_record(self, steps: int | None) -> dict[str, Any]:
        record: dict[str, Any] = self.record | {"precision": self.inputs.precision}
        for each in self._check_inputs():
            if each.kind == "rounding":
                console.warn(f"{each.name} was {each.old} so far, and is {each.new} from here on.")
            if each.kind == "code":
                console.warn(
                    f"{each.name} was edited after it failed. The steps so far were judged by the old one."
                )
                record["measured_on"] = self.inputs.measured_on
        record["code"] = record.get("code", {}) | self.inputs.code
        if steps != record["steps"]:
            record |= {"steps": steps, "earlier_lengths": [*record["earlier_lengths"], record["steps"]]}
        return record


def changed_input_error(change: Difference, run: Path) -> UserError:
    what = change.name if change.kind == "code" else f"The {change.name}"
    return UserError(
        f"{what} has changed since {short_path(run)} was started. Restore it, or use another folder."
    )


def write_failure(folder: Path, config: dict[str, Any], error: BaseException, known: dict[str, Any]) -> None:
    result = {"status": "failed", **_provenance(config)}
    if not isinstance(error, KeyboardInterrupt):
        result["error"] = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        result["diverged"] = isinstance(error, Diverged)
    write_json(folder / "result.json", result | known)


def _provenance(config: dict[str, Any]) -> dict[str, Any]:
    checkout, commit = Path(__file__).parents[2], None
    if (checkout / ".git").exists():
        with suppress(OSError):
            commit = subprocess.run(
                ["git", "rev-parse", "HEAD"], cwd=checkout, capture_output=True, text=True
            ).stdout.strip()
    versions = {"lmexp": __version__, "torch": str(torch.__version__), "python": platform.python_version()}
    return {"task": config["task"].get("name"), "versions": versions, "git_commit": commit or None}
