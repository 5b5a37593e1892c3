"""The processes of a torchrun job. Alone, every function here does the obvious local thing."""

import atexit
import os
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lmexp.checks import UserError

T = TypeVar("T")

# The others wait for the first process while it tokenizes, which can take hours. A process that dies
# closes its connections, so a long limit does not turn a crash into a hang.
CPU_TIMEOUT = timedelta(hours=24)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


def join() -> None:
    """Join the group that torchrun describes, for CPU tensors and Python objects."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("gloo", timeout=CPU_TIMEOUT)
        atexit.register(_leave)


def _leave() -> None:
    dist.destroy_process_group()
    # gloo's threads may outlive that. One that lets go of its last tensor while Python ends aborts the process.
    time.sleep(0.5)


def device_group(device: torch.device) -> Any:
    """A group for tensors on `device`. NCCL keeps its own short timeout, apart from CPU_TIMEOUT."""
    return _nccl_group() if device.type == "cuda" else dist.group.WORLD


@cache
def _nccl_group() -> Any:
    """One for all jobs of a sweep, since each group keeps buffers on the GPU until the process ends."""
    return dist.new_group(backend="nccl")


def total(values: torch.Tensor) -> torch.Tensor:
    """The sum over all processes, on the CPU."""
    values = values.cpu()
    if count() > 1:
        dist.all_reduce(values)
    return values


def total_by_key(values: dict[str, float]) -> dict[str, float]:
    """The sums over all processes. One that had no data may lack some keys."""
    if count() == 1:
        return values
    everyone: list[Any] = [None] * count()
    dist.all_gather_object(everyone, values)
    keys = dict.fromkeys(key for each in everyone for key in each)
    return {key: sum(each.get(key, 0.0) for each in everyone) for key in keys}


def from_each(action: Callable[[], T]) -> list[T]:
    """Run `action` in every process; all get all values, or the first error that a user can mend."""
    if count() == 1:
        return [action()]
    outcomes: list[Any] = [None] * count()
    try:
        own: Any = action()
    except UserError as error:
        own = error
    dist.all_gather_object(outcomes, own)
    for outcome in outcomes:
        if isinstance(outcome, UserError):
            raise outcome
    return outcomes


def anywhere(flag: bool) -> bool:
    return bool(total(torch.tensor(int(flag))))


def on_main(action: Callable[[], T]) -> T:
    """Run `action` in the first process; all get its value, or its error if a user can mend it."""
    if count() == 1:
        return action()
    outcome: list[Any] = [None]
    if is_main():
        try:
            outcome[0] = action()
        except (UserError, OSError) as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
