"""Losses and metrics that a part of a model adds during the forward pass, such as a router's balance."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from lmexp.checks import UserError


class Auxiliary(NamedTuple):
    name: str
    values: Tensor  # (tokens,)
    weight: float  # in the loss


class _Collector(threading.local):
    """Each thread has its own, since two halves of a micro-batch may go through one model at once."""

    entries: list[Auxiliary] | None = None


_collector = _Collector()


def add_loss(name: str, values: Tensor, weight: float = 1.0) -> None:
    """Adds `weight` × the mean of `values` over the step's tokens to the training loss, and logs the mean.

    `values` has one number for each token that the part was given. Outside a training step, nothing happens.
    """
    # torch.compile must not trace the list, or it would compile a graph for each of its lengths.
    record = torch.compiler.disable(_record) if torch.compiler.is_compiling() else _record
    record(name, values, weight)


def add_metric(name: str, values: Tensor) -> None:
    """Logs the mean of `values`, as `add_loss` does, and leaves the loss as it is."""
    add_loss(name, values, weight=0.0)


def _record(name: str, values: Tensor, weight: float) -> None:
    if _collector.entries is None:
        return
    if not torch.is_tensor(values) or values.ndim != 1:
        raise UserError(
            f"The part's {name!r} should be a tensor of shape (tokens,), with a number for each token. "
            "For one number that stands for them all, give value.expand(len(x))."
        )
    _collector.entries.append(Auxiliary(name, values if weight else values.detach(), weight))


@contextmanager
def collecting() -> Iterator[list[Auxiliary]]:
    """Gives the list that this thread's calls go to.

    Activation checkpointing repeats a block in the backward pass, which is outside, so nothing is counted twice.
    """
    outer = _collector.entries
    _collector.entries = []
    try:
        yield _collector.entries
    finally:
        _collector.entries = outer
