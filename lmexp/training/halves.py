"""A small model's micro-batch as two halves, which go through it side by side on a CPU."""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lmexp.data.batch import Batch
from lmexp.models.base import LanguageModel
from lmexp.models.parts import has_user_parts
from lmexp.runtime import processes
from lmexp.runtime.hardware import Hardware
from lmexp.runtime.threads import POOL_THREADS, side_by_side
from lmexp.training.objectives.base import NextToken, Objective
from lmexp.training.settings import Settings

# A larger model's matmuls are worth sharing, and its gradients not worth copying.
MOST_PARAMETERS = 16_000_000
TRIAL_TOKENS = 16
# Gives the loss to differentiate, and sums to log.
Forward = Callable[[Batch], tuple[Tensor, dict[str, Tensor]]]


def suits_halves(model: LanguageModel, objective: Objective, settings: Settings, hardware: Hardware) -> bool:
    """Only code that is known to keep no state in a pass, and to draw no random numbers."""
    return (
        hardware.device.type == "cpu"
        and hardware.precision == "fp32"
        and torch.get_num_threads() >= POOL_THREADS
        and processes.count() == 1
        and model.is_thread_safe
        and type(objective) is NextToken
        and model.num_parameters() <= MOST_PARAMETERS
        and not (model.adapter_base or settings.neftune_alpha or settings.compile is True)
        and not any(getattr(block, "dropout", 0) for block in model.blocks)
        and (not has_user_parts(model) or _changes_nothing(model))
    )


def _changes_nothing(model: LanguageModel) -> bool:
    """Tries a user's parts on a copy. A training pass must draw no random number, and leave every module as it was."""
    trial = copy.deepcopy(model).train()
    tokens = [token % model.vocab_size for token in range(TRIAL_TOKENS)]
    with torch.random.fork_rng(devices=[]):
        before = _state_of(trial)
        trial.hidden_states(Batch.from_documents([tokens]))
        return _state_of(trial) == before


def _state_of(model: LanguageModel) -> list[Any]:
    """The random generators, and each attribute of each module by its identity, or by its content if it has any."""
    state: list[Any] = [torch.get_rng_state().tolist(), random.getstate()]
    for module in model.modules():
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            state.append(id(value))
            if isinstance(value, torch.Generator):
                state.append(value.get_state().tolist())
            elif isinstance(value, Tensor):
                state.append(value.tolist())
            elif isinstance(value, dict):
                state.append([id(each) for each in value.values()])
            elif isinstance(value, list | set):
                state.append([id(each) for each in value])
    return state


def run_side_by_side(
    model: LanguageModel, forward: Forward, batches: Sequence[Batch]
) -> Iterator[dict[str, Tensor]]:
    """Gives each batch's sums. Gradients are added in the batches' order, whichever thread finishes first."""
    params = [param for param in model.parameters() if param.requires_grad]

    def differentiate(batch: Batch) -> tuple[Sequence[Tensor | None], dict[str, Tensor]]:
        scaled, losses = forward(batch)
        return torch.autograd.grad(scaled, params, allow_unused=True), losses

    for grads, losses in side_by_side(differentiate, batches):
        for param, grad in zip(params, grads, strict=True):
            if grad is not None:
                param.grad = grad.contiguous() if param.grad is None else param.grad + grad
        yield losses
