"""checkpoints/step-N: torch.distributed.checkpoint's files, and state.json with a checksum of each."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lmexp.checks import UserError
from lmexp.runtime import processes
from lmexp.runtime.files import (
    check_format,
    digest,
    discard,
    disk_usage,
    file_digest,
    publish,
    read_json,
    recover,
    stage_of,
    staged,
    write_json,
)
from lmexp.tracking import console, runs
from lmexp.tracking.commands import override
from lmexp.tracking.keys import EXTENSIBLE
from lmexp.tracking.run import Run
from lmexp.training.branches import other_lengths
from lmexp.training.progress import Progress
from lmexp.training.settings import Settings
from lmexp.training.state import load_state, save_state
from lmexp.training.trainer import Trainer

FORMAT_VERSION = 1
SOURCE_STATE = "batch_source.pt"  # only if the source has any


class Checkpoints:
    def __init__(self, run: Run, keep: int, settings: Settings, steps: int) -> None:
        self.run, self.keep, self.folder = run, keep, run.folder / "checkpoints"
        self.is_extensible = settings.schedule in EXTENSIBLE
        self.schedule = {
            "warmup": settings.warmup_steps(steps),
            "peak": settings.last_step_at_peak(steps),
            "steps": steps,
        }
        # A longer run would have been the same up to here, so this one outlasts newer ones.
        self.branch_step = self.schedule["peak"] if settings.schedule == "wsd" else None
        self.first_evaluation = settings.eval_interval or 0

    def save(self, trainer: Trainer, progress: Progress) -> None:
        target = self.folder / f"step-{progress.step}"
        stage = stage_of(target)
        state = {
            "format_version": FORMAT_VERSION,
            "progress": asdict(progress),
            "scaler": trainer.scaler.state_dict(),
            "micro_batch_tokens": {
                "planned": trainer.planned_micro_batch_tokens,
                "used": trainer.micro_batch_tokens,
            },
            "schedule": self.schedule,
            "wandb_id": self.run.record["wandb_id"],
            "fingerprints": self.run.record["fingerprints"],
        }

        def commit() -> None:
            if source_state := trainer.feed.source_state():
                torch.save(source_state, stage / SOURCE_STATE)
            state["files"] = {file.name: file_digest(file) for file in sorted(stage.iterdir())}
            write_json(stage / "state.json", state)
            # Of the values as they are read back, in which a NaN is null.
            write_json(stage / "state.json", state | {"checksum": digest(read_json(stage / "state.json"))})
            if progress.step == self.branch_step and (self.run.folder / "best").exists():
                shutil.copytree(self.run.folder / "best", stage / "best")
            self.run.sync_metrics()
            publish(target)
            self.prune(max(self.keep, 1))

        try:
            save_state(trainer, stage)
            processes.on_main(commit)
        except OSError as error:
            if processes.is_main():
                shutil.rmtree(stage, ignore_errors=True)
            raise UserError(
                f"The checkpoint of step {progress.step} could not be written ({error}); earlier ones are intact. "
                f"If the disk is full, free some space. Then continue with {override('resume', self.run.path)}"
            ) from None

    def restore(self, trainer: Trainer) -> Progress | None:
        """Load the newest sound checkpoint, if there is one."""
        if self.is_extensible:
            processes.on_main(self._go_back_to_shared_steps)
        found = processes.on_main(lambda: self._newest_sound() or self._of_other_length())
        if found is None:
            return None
        folder, state = found
        load_state(trainer, folder)
        if SOURCE_STATE in state["files"]:
            trainer.batch_source.load_state_dict(torch.load(folder / SOURCE_STATE, "cpu", weights_only=False))
        if state["scaler"] and trainer.scaler.is_enabled():
            trainer.scaler.load_state_dict(state["scaler"])
        if state["micro_batch_tokens"]["planned"] == trainer.planned_micro_batch_tokens:
            trainer.micro_batch_tokens = state["micro_batch_tokens"]["used"]
        console.note(f"Continuing from step {state['progress']['step']}.")
        return Progress(**state["progress"])

    def prune(self, keep: int) -> None:
        for step, folder in list(runs.checkpoints(self.run.folder).items())[keep:]:
            if step != self.branch_step or not keep:
                discard(folder)

    def check_space(self, parameters: int, saves: int) -> None:
        """Refuse a run that would fill the disk: best/ and final/, the checkpoints, and one being written."""
        weights = 4 * parameters
        checkpoints = min(max(self.keep, 1) + 1, saves)
        if self.branch_step:
            checkpoints += 1
        needed = 2 * weights + checkpoints * 3 * weights  # each holds the weights and two moments
        own = disk_usage(*(self.run.folder / name for name in ("best", "final", "checkpoints")))
        available = shutil.disk_usage(self.run.folder).free + own
        if available < needed:
            raise UserError(
                f"This run needs {console.size(needed)} of disk space, and {self.run.path} has "
                f"{console.size(available)}. Free some, lower keep_checkpoints, or move it with hydra.run.dir."
            )

    def _go_back_to_shared_steps(self) -> None:
        """Drop the checkpoints that a straight run of the present length would not have made."""
        recover(self.folder)
        states = {step: _sound_state(folder) for step, folder in runs.checkpoints(self.run.folder).items()}
        apart = {
            step: state["schedule"]
            for step, state in states.items()
            if state and not self._shares(step, state["schedule"])
        }
        if not apart:
            return
        left = [step for step in states if step not in apart]
        if not left:
            before = next(iter(apart.values()))["warmup"]
            console.warn(
                f"No checkpoint lies on the new schedule, whose warm-up has {self.schedule['warmup']} steps where the "
                f"old one had {before}, so training starts over. A warm-up of fixed length, as with warmup_ratio=0 "
                f"min_warmup_steps={before}, lets a run grow from before its decay."
            )
        elif (earlier_best := self.folder / f"step-{left[0]}" / "best").exists():
            with staged(self.run.folder / "best") as stage:
                shutil.copytree(earlier_best, stage, dirs_exist_ok=True)
        for step in apart:
            discard(self.folder / f"step-{step}")

    def _of_other_length(self) -> tuple[Path, dict[str, Any]] | None:
        """The latest checkpoint of the sweep that this run would have made too.

        It must be from before the first evaluation, or this run would lack the best/ that was saved there.
        """
        if not (self.run.launch.sweep and self.is_extensible and self.first_evaluation):
            return None
        last = min(self.first_evaluation, self.schedule["steps"]) - 1
        found = [each for run in other_lengths(self.run) for each in runs.checkpoints(run).items()]
        for step, folder in sorted(found, reverse=True):
            state = _sound_state(folder) if step <= min(last, self.schedule["peak"]) else None
            if state and self._shares(step, state["schedule"]):
                shutil.copyfile(folder.parents[1] / "metrics.jsonl", self.run.folder / "metrics.jsonl")
                state["progress"]["best_loss"] = None  # so that the first evaluation writes best/
                return folder, state
        return None

    def _shares(self, step: int, other: dict[str, int]) -> bool:
        is_before_decay = step <= min(other["peak"], self.schedule["peak"])
        return other == self.schedule or (other["warmup"] == self.schedule["warmup"] and is_before_decay)

    def _newest_sound(self) -> tuple[Path, dict[str, Any]] | None:
        recover(self.folder)
        damaged: list[Path] = []
        for folder in runs.checkpoints(self.run.folder).values():
            if (state := _sound_state(folder)) is None:
                damaged.append(folder)
                continue
            if state["fingerprints"] != self.run.record["fingerprints"]:
                raise UserError(
                    f"{folder} was made from other data or another model than this run. Remove it."
                )
            for later in damaged:
                console.warn(f"{later} is damaged. Continuing from {folder.name} instead.")
                discard(later)
            return folder, state
        if damaged:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or delete them to start again."
            )
        return None


def _sound_state(folder: Path) -> dict[str, Any] | None:
    try:
        state = read_json(folder / "state.json")
    except UserError:
        return None
    if state.pop("checksum", None) != digest(state):
        return None
    check_format(folder, state["format_version"], FORMAT_VERSION)
    for name, checksum in state["files"].items():
        if not (folder / name).is_file() or file_digest(folder / name) != checksum:
            return None
    return state
