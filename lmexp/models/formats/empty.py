"""A model without weights yet."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch
from torch.overrides import TorchFunctionMode

from lmexp.checks import UserError
from lmexp.models.base import LanguageModel
from lmexp.runtime.hardware import machine_memory_bytes
from lmexp.tracking import console


def build_empty(model_class: Callable[..., LanguageModel], arguments: dict[str, Any]) -> LanguageModel:
    """A model whose weights are about to be overwritten, so no time or random numbers go into them."""
    with _EmptyWeights(), torch.random.fork_rng(devices=[]):
        return model_class(**arguments)


class _EmptyWeights(TorchFunctionMode):
    """Skips initialization, and refuses a model that cannot fit before its memory is asked for."""

    def __init__(self) -> None:
        super().__init__()
        # On Windows psutil needs performance counters for this, which are often switched off.
        swap = 0 if os.name == "nt" else psutil.swap_memory().total
        self.bytes, self.limit = 0, machine_memory_bytes() + swap

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        if func in (torch.empty, torch.randn) and args:
            self.bytes += 4 * math.prod(args[0] if isinstance(args[0], Sequence) else args)
            if self.bytes > self.limit:
                raise UserError(
                    f"The model's weights would take more than this machine's {console.size(self.limit)} of memory. "
                    "Check its sizes, or use a smaller one."
                )
        return func(*args, **(kwargs or {}))
