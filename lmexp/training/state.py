"""A trainer's weights and optimizer state as one flat dict, and that dict to and from a folder."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmexp.models.formats.weights import distinct_weights
from lmexp.training.trainer import Trainer


def save_state(trainer: Trainer, folder: Path) -> None:
    with _distributed_checkpoint() as dcp:
        dcp.save(_model_state(trainer) | _optimizer_state(trainer), checkpoint_id=folder)


def load_state(trainer: Trainer, folder: Path) -> None:
    with _distributed_checkpoint() as dcp:
        entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        _leave_stacks_with_adamw(trainer, entries)
        stored = _model_state(trainer) | _optimizer_slots(trainer, entries)
        dcp.load(stored, checkpoint_id=folder)  # the weights are filled in place
    _load_optimizer(trainer, stored)


@contextmanager
def _distributed_checkpoint() -> Iterator[Any]:
    """torch's library, which is slow to import. A failure in any process becomes an OSError in all."""
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process needs none
        try:
            yield dcp
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise OSError(str(cause)) from cause


def _model_state(trainer: Trainer) -> dict[str, Any]:
    """An adapter's base comes from its own folder."""
    weights, is_whole = distinct_weights(trainer.model), not trainer.model.adapter_base
    return {
        f"model/{name}": weight.detach()
        for name, weight in weights.items()
        if is_whole or weight.requires_grad
    }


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


def _leave_stacks_with_adamw(trainer: Trainer, entries: dict[str, Any]) -> None:
    """In 0.2.0, Muon gave stacked matrices to AdamW. Such a run continues as it began."""
    stacks = [
        param
        for name, param in trainer.model.named_parameters()
        if param.ndim == 3 and f"optimizer/{name}/exp_avg" in entries
    ]
    for param in stacks:
        vars(param)["is_stack"] = False
    if stacks:
        trainer.reset_optimizer()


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
