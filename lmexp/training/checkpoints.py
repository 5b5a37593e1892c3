"""checkpoints/step-N: torch.distributed.checkpoint's files, and state.json with a checksum of each."""

import shutil
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmexp.checks import UserError
from lmexp.models.weights import distinct_weights
from lmexp.runtime import processes
from lmexp.runtime.files import (
    check_format,
    digest,
    discard,
    file_digest,
    publish,
    read_json,
    recover,
    stage_of,
    write_json,
)
from lmexp.tracking import console
from lmexp.tracking.commands import override
from lmexp.tracking.run import Run
from lmexp.training.progress import Progress
from lmexp.training.trainer import Trainer

FORMAT_VERSION = 1
ALONE_WARNING = "torch.distributed is disabled"


class Checkpoints:
    def __init__(self, run: Run, keep: int) -> None:
        self.run, self.keep, self.folder = run, keep, run.folder / "checkpoints"

    def save(self, trainer: Trainer, progress: Progress) -> None:
        import torch.distributed.checkpoint as dcp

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
            "wandb_id": self.run.record["wandb_id"],
            "fingerprints": self.run.record["fingerprints"],
        }

        def commit() -> None:
            state["files"] = {file.name: file_digest(file) for file in sorted(stage.iterdir())}
            write_json(stage / "state.json", state)
            # Of the values as they are read back, in which a NaN is null.
            write_json(stage / "state.json", state | {"checksum": digest(read_json(stage / "state.json"))})
            self.run.sync_metrics()
            publish(target)
            self.prune(max(self.keep, 1))

        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ALONE_WARNING)
                dcp.save(_model_state(trainer) | _optimizer_state(trainer), checkpoint_id=stage)
            processes.on_main(commit)
        except (OSError, dcp.CheckpointException) as error:
            if processes.is_main():
                shutil.rmtree(stage, ignore_errors=True)
            cause = (
                next(iter(error.failures.values()))[0]
                if isinstance(error, dcp.CheckpointException)
                else error
            )
            raise UserError(
                f"The checkpoint of step {progress.step} could not be written ({cause}); earlier ones are intact. "
                f"If the disk is full, free some space. Then continue with {override('resume', self.run.path)}"
            ) from None

    def restore(self, trainer: Trainer) -> Progress | None:
        """Load the newest sound checkpoint, if there is one."""
        found = processes.on_main(self._newest_sound)
        if found is None:
            return None
        import torch.distributed.checkpoint as dcp

        folder, state = found
        entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        stored = _model_state(trainer) | _optimizer_slots(trainer, entries)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ALONE_WARNING)
            dcp.load(stored, checkpoint_id=folder)
        _load_optimizer(trainer, stored)
        if state["scaler"] and trainer.scaler.is_enabled():
            trainer.scaler.load_state_dict(state["scaler"])
        if state["micro_batch_tokens"]["planned"] == trainer.planned_micro_batch_tokens:
            trainer.micro_batch_tokens = state["micro_batch_tokens"]["used"]
        console.say(f"Continuing from step {state['progress']['step']}.")
        return Progress(**state["progress"])

    def prune(self, keep: int) -> None:
        for folder in self._newest_first()[keep:]:
            discard(folder)

    def check_space(self, parameters: int, saves: int) -> None:
        """Refuse a run that would fill the disk: best/ and final/, the checkpoints, and one being written."""
        weights = 4 * parameters
        needed = 2 * weights + 3 * weights * min(max(self.keep, 1) + 1, saves)
        own = (
            file for name in ("best", "final", "checkpoints") for file in (self.run.folder / name).rglob("*")
        )
        available = shutil.disk_usage(self.run.folder).free + sum(file.stat().st_size for file in own)
        if available < needed:
            raise UserError(
                f"This run needs {console.size(needed)} of disk space, and {self.run.path} has "
                f"{console.size(available)}. Free some, lower keep_checkpoints, or move it with hydra.run.dir."
            )

    def _newest_first(self) -> list[Path]:
        folders = (folder for folder in self.folder.glob("step-*") if folder.name[5:].isdecimal())
        return sorted(folders, key=lambda folder: -int(folder.name[5:]))

    def _newest_sound(self) -> tuple[Path, dict[str, Any]] | None:
        recover(self.folder)
        damaged: list[Path] = []
        for folder in self._newest_first():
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
    files = state["files"].items()
    return (
        state
        if all((folder / name).is_file() and file_digest(folder / name) == value for name, value in files)
        else None
    )


def _model_state(trainer: Trainer) -> dict[str, Any]:
    return {f"model/{name}": weight.detach() for name, weight in distinct_weights(trainer.model).items()}


def _optimizer_state(trainer: Trainer) -> dict[str, Any]:
    """By parameter name. Anything but a tensor goes in a tuple, which the library stores whole."""
    groups = [
        {key: value for key, value in group.items() if key != "params"}
        for group in trainer.optimizer.param_groups
    ]
    state: dict[str, Any] = {"optimizer/groups": (groups,)}
    for name, param in trainer.model.named_parameters():
        for key, value in trainer.optimizer.state.get(param, {}).items():
            state[f"optimizer/{name}/{key}"] = value if isinstance(value, Tensor) else (value,)
    return state


def _optimizer_slots(trainer: Trainer, entries: dict[str, Any]) -> dict[str, Any]:
    """Places to load the optimizer's state into, sharded as the parameters are now."""
    slots: dict[str, Any] = {key: () for key in entries if key.startswith("optimizer/")}
    for key in slots:
        if hasattr(entry := entries[key], "size"):
            param, dtype = trainer.model.get_parameter(key.split("/")[1]), entry.properties.dtype
            slots[key] = (
                torch.empty_like(param, dtype=dtype)
                if entry.size == param.shape
                else torch.empty(entry.size, dtype=dtype)
            )
    return slots


def _load_optimizer(trainer: Trainer, stored: dict[str, Any]) -> None:
    optimizer = trainer.optimizer
    names = {param: name for name, param in trainer.model.named_parameters()}
    indices = {
        names[param]: index
        for index, param in enumerate(p for group in optimizer.param_groups for p in group["params"])
    }
    state: dict[int, dict[str, Any]] = {}
    for path, value in stored.items():
        if path.startswith("optimizer/") and path != "optimizer/groups":
            _, name, key = path.split("/", 2)
            state.setdefault(indices[name], {})[key] = value if isinstance(value, Tensor) else value[0]
    groups = zip(optimizer.state_dict()["param_groups"], stored["optimizer/groups"][0], strict=True)
    optimizer.load_state_dict({"state": state, "param_groups": [now | saved for now, saved in groups]})
