"""A job's folder and wandb run. Only the first process of a torchrun job writes."""

import json
import os
import platform
import secrets
import subprocess
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from filelock import Timeout

from lmexp import __version__
from lmexp.checks import Diverged, UserError
from lmexp.runtime import processes
from lmexp.runtime.files import recover, to_json, write_json, write_text
from lmexp.tracking import console, runs
from lmexp.tracking.commands import override, short_path
from lmexp.tracking.experiment import LENGTH_KEYS, changeable_keys, differences
from lmexp.tracking.launch import Launch
from lmexp.tracking.metric import Metric
from lmexp.tracking.services.wandb_run import WandbRun, WandbSettings

OWN_NAMES = (
    "metrics.jsonl",
    "best",
    "final",
    "model",
    "checkpoints",
    "journal",
    "predictions.jsonl",
    "benchmark_answers.jsonl",
    "sweep.json",
)
SHOWN_DIFFERENCES = 8


class AlreadyFinished(Exception):
    """Ends a job whose folder holds its result, from the same settings, inputs and code."""


class Run:
    """Entering claims the folder. It is written to only from `start` on, so a refused job changes nothing."""

    def __init__(
        self, folder: Path, config: dict[str, Any], launch: Launch, wandb: WandbSettings, code: dict[str, str]
    ) -> None:
        self.folder, self.config, self.launch = folder, config, launch
        self.code = code  # a fingerprint of each of the user's files that the job runs
        self.headline: Metric | None = None
        self.is_ranked = True  # whether comparisons take it in
        self.wandb = WandbRun(wandb)
        self.record: dict[str, Any] = {}  # run.json
        self.so_far: dict[str, Any] = {}  # the result, should the job end early
        self.data_source: str | None = None  # the data's fingerprint before it is tokenized
        self._lock = runs.lock_of(folder)
        self.is_started = False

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
        if processes.on_main(lambda: self._finished(fingerprints, steps)):
            raise AlreadyFinished

    def start(self, fingerprints: dict[str, str], steps: int | None = None) -> None:
        """`fingerprints` identify the inputs, such as the data; `steps` is the length of training."""
        if self.launch.sweep and fingerprints:
            self.skip_if_finished(fingerprints, steps)
        self.record = processes.on_main(lambda: self._start(fingerprints, steps))
        self.is_started = True

    def rewind(self, step: int) -> None:
        """Forget the metrics after `step`, and a line that a kill cut short."""
        file = self.folder / "metrics.jsonl"
        if processes.is_main():
            lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
            kept = []
            for line in lines:
                with suppress(ValueError):  # a power cut can leave anything
                    kept += [line.decode() + "\n"] if json.loads(line)["step"] <= step else []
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
        self._check_config()
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(
                f"Another job is running in {self.path}. Wait for it, or use another folder."
            ) from None
        return self._check_config()  # again, since that job may have come and gone

    def _check_config(self) -> dict[str, Any]:
        if not runs.is_run(self.folder):
            # In a sweep, a lone result.json is the note of a job that failed before it began.
            names = (*OWN_NAMES, "config.yaml", *([] if self.launch.sweep else ["result.json"]))
            taken = [name for name in names if (self.folder / name).exists()]
            if taken and not (taken == ["config.yaml"] and (self.folder / ".lock").exists()):
                raise UserError(
                    f"{self.path} is not a run, but holds {taken[0]}, which a run would replace. Use another folder."
                )
            return {}
        record = runs.read_record(self.folder)
        changed = differences(runs.read_config(self.folder), self.config)
        grown = {key: changed.pop(key) for key in changeable_keys(self.config) if key in changed}
        if changed or (grown and not self.config.get("resume")):
            items = [f"{key} ({old} there, {new} here)" for key, (old, new) in (changed or grown).items()]
            more = f" and {len(items) - SHOWN_DIFFERENCES} more" if len(items) > SHOWN_DIFFERENCES else ""
            fix = (
                "Start a new run in another folder"
                if changed
                else f"To train it longer, use {override('resume', self.path)}"
            )
            raise UserError(
                f"{self.path} holds another experiment: {', '.join(items[:SHOWN_DIFFERENCES])}{more}. {fix}."
            )
        if edited := edited_files(record, self.code):
            raise UserError(
                f"{edited[0]} has changed since {self.path} was started. Restore it, or use another folder."
            )
        return record

    def _finished(self, fingerprints: dict[str, str], steps: int | None) -> bool:
        if not self.record:
            return False
        if changed := _differing(self.record["fingerprints"], fingerprints):
            raise UserError(
                f"The {changed[0]} has changed since {self.path} was started. Restore it, or use another folder."
            )
        result, before = runs.read_result(self.folder), self.record["steps"]
        finished = result.get("status") == "finished"
        if steps is None or steps == before:
            return finished and not differences(runs.read_config(self.folder), self.config).keys() - set(
                LENGTH_KEYS
            )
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
        return False

    def _start(self, fingerprints: dict[str, str], steps: int | None) -> dict[str, Any]:
        self._finished(fingerprints, steps)
        recover(self.folder)
        record = self.record or {
            "format_version": runs.FORMAT_VERSION,
            **asdict(self.launch),
            "fingerprints": fingerprints,
            "data_source": self.data_source,
            "wandb_id": secrets.token_hex(6),
            "steps": steps,
            "earlier_lengths": [],
            "ranked": self.is_ranked,
        }
        record |= {"code": record.get("code", {}) | self.code}
        if steps != record["steps"]:
            record |= {"steps": steps, "earlier_lengths": [*record["earlier_lengths"], record["steps"]]}
        # In this order: a kill in between must leave neither a stale result nor a run without its config.
        (self.folder / "result.json").unlink(missing_ok=True)
        config = self.config | ({"resume": None} if "resume" in self.config else {})
        write_text(self.folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        write_json(self.folder / "run.json", record)
        console.say(f"Run folder: {self.path}")
        self.wandb.start(self.folder, record["wandb_id"], config, self.folder.name, record["sweep"])
        return record


def edited_files(record: dict[str, Any], code: dict[str, str]) -> list[str]:
    """The user's files that differ from those that the run was made with."""
    return _differing(record.get("code", {}), code)


def _differing(saved: dict[str, str], now: dict[str, str]) -> list[str]:
    return [name for name, value in now.items() if saved.get(name, value) != value]


def write_failure(folder: Path, config: dict[str, Any], error: BaseException, known: dict[str, Any]) -> None:
    reason = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    cause = (
        {}
        if isinstance(error, KeyboardInterrupt)
        else {"error": reason, "diverged": isinstance(error, Diverged)}
    )
    write_json(folder / "result.json", {"status": "failed", **_provenance(config), **cause, **known})


def _provenance(config: dict[str, Any]) -> dict[str, Any]:
    checkout, commit = Path(__file__).parents[2], None
    if (checkout / ".git").exists():
        with suppress(OSError):
            commit = subprocess.run(
                ["git", "rev-parse", "HEAD"], cwd=checkout, capture_output=True, text=True
            ).stdout.strip()
    versions = {"lmexp": __version__, "torch": str(torch.__version__), "python": platform.python_version()}
    return {"task": config["task"].get("name"), "versions": versions, "git_commit": commit or None}
