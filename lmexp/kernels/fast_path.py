"""Checks a fast kernel on first use, by comparing it with its plain version on a small input on the real device."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lmexp.checks import first_line
from lmexp.runtime.hardware import is_out_of_memory
from lmexp.tracking import console

Pairs = Sequence[tuple[Tensor, Tensor]]  # (the fast result, the plain result)
TOLERANCES = {torch.float32: 3e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}  # TF32 fits the first


class Unavailable(Exception):
    """Raised by a trial where the fast path is not meant to run. It is no fault, so only `missed_on` tells of it."""


@dataclass(eq=False)
class FastPath:
    name: str
    trial: Callable[..., Pairs]  # takes the device, and whatever else the path is compiled or chosen for
    missed_on: tuple[str, ...] = ()  # the types of device on which a job says so if it goes without
    obstacles: dict[Hashable, str | None] = field(default_factory=dict)
    is_avoided: bool = False
    _said: set[str] = field(default_factory=set)

    def works(self, device: torch.device, *case: Hashable, **given: Any) -> bool:
        if self.is_avoided:
            return False
        obstacle = self.obstacle(device, *case, **given)
        if obstacle and device.type in self.missed_on and obstacle not in self._said:
            self._said.add(obstacle)
            console.warn(f"{self.name} is not used: {obstacle}. The slower, plain version is.")
        return obstacle is None

    @contextmanager
    def avoided(self) -> Iterator[None]:
        """Within the block, the plain version is used."""
        self.is_avoided = True
        try:
            yield
        finally:
            self.is_avoided = False

    def obstacle(self, device: torch.device, *case: Hashable, **given: Any) -> str | None:
        """Why the fast path cannot be used, or None. The answer is cached by device and `case`, not by `given`."""
        key = device, *case
        if key not in self.obstacles:
            self.obstacles[key] = self._try(device, case, given)
        return self.obstacles[key]

    def _try(self, device: torch.device, case: tuple[Hashable, ...], given: dict[str, Any]) -> str | None:
        try:
            with _apart_from_the_job(device):
                fault = _disagreement(self.trial(device, *case, **given))
        except Unavailable as reason:
            return str(reason)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            fault = f"{type(error).__name__}: {first_line(error)}"
        if fault:
            self._said.add(fault)
            console.warn(
                f"{self.name} failed its check on {device.type} ({fault}). The slower, plain version is used.",
                from_any_process=True,
            )
        return fault


def sample(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Normal samples from a private generator, so that a check never changes a job's random numbers."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, device="cpu").to(device, dtype) for shape in shapes]


def with_gradients(
    fast: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> Pairs:
    """Both functions' outputs, and their gradients for each input."""
    results = []
    for function in fast, plain:
        leaves = [each.clone().requires_grad_() for each in inputs]
        output = function(*leaves)
        [weights] = sample(output.device, output.dtype, output.shape)
        results.append([output, *torch.autograd.grad(output, leaves, weights)])
    return list(zip(*results, strict=True))


@contextmanager
def _apart_from_the_job(device: torch.device) -> Iterator[None]:
    """First use may come inside generation, mixed precision or a block that is being checkpointed."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


def _disagreement(pairs: Pairs) -> str | None:
    """The dtype of the plain result sets the tolerance. Integers must be equal."""
    for fast, plain in pairs:
        found, expected = (each.detach().cpu().double() for each in (fast, plain))
        if found.shape != expected.shape:
            return f"a result has shape {tuple(found.shape)}, not {tuple(expected.shape)}"
        error = float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-30))
        if not error <= TOLERANCES.get(plain.dtype, 0):
            return f"a result is off by {error:.1%}"
    return None
