"""The floating-point operations that training takes, for any model.

Only matmuls count, forward and backward, with the head and attention. Work that the hardware or the batching adds
does not: masked attention scores, padding and recomputed activations. So the count is the same on every machine.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lmexp.checks import first_line
from lmexp.data.batch import Batch
from lmexp.kernels.tiled_attention import TILED_ATTENTION
from lmexp.models.base import LanguageModel
from lmexp.tracking import console

PROBE_LENGTHS = (2, 4, 6)  # short enough to cost nothing, and to lie inside any window or chunk
# For each of torch's matmuls, the place of its left operand among the arguments. The right one follows.
MATMULS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "_linear_pointwise": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}


@dataclass(frozen=True)
class FlopCounter:
    """Call it with a batch. The rates are measured once, on a few short documents."""

    per_token: float
    per_pair: float  # of a query and a key, in all layers together
    per_target: float  # the head
    model: LanguageModel

    @classmethod
    def of(cls, model: LanguageModel) -> "FlopCounter":
        """The model must be on the CPU, and have the parameters frozen that will not train."""
        try:
            # The counter sees only torch's own operations.
            with torch.random.fork_rng(devices=[]), torch.enable_grad(), TILED_ATTENTION.avoided():
                return cls._probe(model.eval())
        except Exception as error:  # the user's code may need a GPU, or longer documents
            console.warn(
                f"FLOPs could not be counted ({first_line(error)}), so they are 6 × parameters × tokens."
            )
            return cls(6 * model.num_parameters(), 0, 0, model)

    @classmethod
    def _probe(cls, model: LanguageModel) -> "FlopCounter":
        batches = [Batch(torch.zeros(length, dtype=torch.long), (length,)) for length in PROBE_LENGTHS]
        # This pass is not counted, since fast kernels check themselves on first use.
        hidden = model.hidden_states(batches[0])
        model.head_logits(hidden)
        per_target = _count(model, model.head_logits, hidden) / len(hidden)
        # A document of n tokens costs a constant, plus a rate for each token, plus one for each of its n² pairs.
        counts = [_count(model, model.hidden_states, batch) for batch in batches]
        per_pair, per_token, _ = np.polyfit(PROBE_LENGTHS, counts, 2).round().clip(min=0).tolist()
        return cls(per_token, per_pair, per_target, model)

    def __call__(self, batch: Batch) -> float:
        model, tokens = self.model, len(batch.tokens)
        if model.reads_shared_starts:
            tokens -= sum(batch.shared)
        windows = getattr(model, "windows", None) or [None]
        pairs = sum(_visible_pairs(batch.lengths, window) for window in windows) / len(windows)
        flops = self.per_token * tokens + self.per_pair * pairs + self.per_target * batch.num_targets
        return flops + model.architecture.other_flops(model, batch.lengths)


def _visible_pairs(lengths: Sequence[int], window: int | None) -> int:
    """A token sees itself and those before it in its document, up to `window` of them."""
    sizes = np.array(lengths)
    beyond = np.maximum(sizes - window, 0) if window else np.zeros_like(sizes)
    return int((sizes * (sizes + 1) - beyond * (beyond + 1)).sum()) // 2


def _count(model: LanguageModel, function: Callable[[Any], Tensor], argument: Any) -> int:
    counter = _Counter()
    with ExitStack() as stack:
        for layer in model.modules():
            if hasattr(layer, "num_packed_weights") and hasattr(layer, "in_features"):
                stack.enter_context(layer.register_forward_pre_hook(counter.enter_quantized))
                stack.enter_context(layer.register_forward_hook(counter.leave_quantized))
        with counter:
            function(argument)
    return counter.flops


class _Counter(TorchDispatchMode):
    """Sees only the forward pass. A matmul's backward pass repeats its work for each operand that has a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self._before_quantized = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch would import its compiler only to switch it off, which doubles a small run's start."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        if name in MATMULS:
            left, right = args[MATMULS[name]], args[MATMULS[name] + 1]
            self._add(output.numel() * left.shape[-1], left, right)
        elif name == "convolution":
            self._add(output.numel() * math.prod(args[1].shape[1:]), args[0], args[1])
        elif name.startswith("_scaled_dot_product"):
            query, key, value = args[:3]
            self.flops += (
                6 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
            )
        return output

    def enter_quantized(self, layer: Any, inputs: Any) -> None:
        self._before_quantized = self.flops

    def leave_quantized(self, layer: Any, inputs: Any, output: Tensor) -> None:
        """Its kernel may be one that torch does not see, so the layer counts by its shape instead."""
        self.flops = self._before_quantized
        self._add(output.numel() * layer.in_features, inputs[0])

    def _add(self, multiply_adds: int, *operands: Tensor) -> None:
        passes = 1 + sum(operand.requires_grad for operand in operands)
        self.flops += 2 * multiply_adds * passes
