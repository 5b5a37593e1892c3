"""`diagnostics=true`: four numbers for each block, at each logged step. Nothing here changes the result."""

import math
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lmexp.data.batch import Batch
from lmexp.kernels.attention import PACKED_ATTENTION
from lmexp.kernels.tiled_attention import TILED_ATTENTION
from lmexp.models.base import LanguageModel
from lmexp.runtime import processes
from lmexp.runtime.hardware import Hardware

PROBE_TOKENS = 512  # of the step's batch, on which activations and attention are measured
SOFTMAXES = (torch.softmax, Tensor.softmax, F.softmax)


class Diagnostics:
    def __init__(self, model: LanguageModel, hardware: Hardware) -> None:
        self.model, self.hardware = model, hardware
        self._grad_norms: list[float] = []
        self._weights_before: list[list[Tensor]] = []

    def see_gradients(self) -> None:
        """Before they are clipped and applied."""
        blocks = self._trained_parameters()
        self._grad_norms = self._norms(
            [[_local(p.grad) for p in own if p.grad is not None] for own in blocks]
        )
        self._weights_before = [[_local(param).clone() for param in own] for own in blocks]

    def measure(self, batch: Batch) -> list[dict[str, float | None]]:
        """After the step on this batch. Every process calls it."""
        weights = self._norms(self._weights_before)
        for before, params in zip(self._weights_before, self._trained_parameters(), strict=True):
            for old, param in zip(before, params, strict=True):
                old.sub_(_local(param))
        updates = self._norms(self._weights_before)
        self._weights_before = []
        activations, logits = self._probe(batch)
        return [
            {
                "grad_norm": self._grad_norms[index],
                "update_ratio": updates[index] / weights[index] if weights[index] else 0.0,
                "activation_rms": activations.get(index),
                "max_attention_logit": logits.get(index),
            }
            for index in range(len(weights))
        ]

    def _trained_parameters(self) -> list[list[Tensor]]:
        return [[param for param in block.parameters() if param.requires_grad] for block in self.model.blocks]

    def _norms(self, blocks: list[list[Tensor]]) -> list[float]:
        norms = [torch.nn.utils.get_total_norm(tensors).float().cpu() for tensors in blocks]
        squares = torch.stack(norms).double().square()
        return (processes.total(squares) if self.hardware.sharded else squares).sqrt().tolist()

    @torch.no_grad()
    def _probe(self, batch: Batch) -> tuple[dict[int, float], dict[int, float]]:
        """A pass of its own, in eval mode, so that the step keeps its fast kernels and its random numbers."""
        outputs: dict[int, list[Tensor]] = defaultdict(list)
        attention = _AttentionLogits()

        def enter(index: int, *_: Any) -> None:
            attention.block = index

        def leave(index: int, block: Any, inputs: Any, output: Any) -> None:
            attention.block = None
            stream = output if isinstance(output, Tensor) else output[0]
            outputs[index].append(stream.float().square().mean(-1).flatten())

        with ExitStack() as stack:
            for index, block in enumerate(self.model.blocks):
                stack.enter_context(block.register_forward_pre_hook(partial(enter, index)))
                stack.enter_context(block.register_forward_hook(partial(leave, index)))
            # The kernels for packed documents would hide their queries and keys.
            with PACKED_ATTENTION.avoided(), TILED_ATTENTION.avoided(), self.hardware.autocast(), attention:
                self.model.eval()(_first_tokens(batch).to(self.hardware.device), readout=lambda *_: None)
        activations = {index: math.sqrt(torch.cat(squares).mean()) for index, squares in outputs.items()}
        return activations, {
            index: float(torch.stack(each).max()) for index, each in attention.maxima.items()
        }


class _AttentionLogits(TorchFunctionMode):
    """Notes the largest input of each attention softmax, whether a fused kernel or the model itself takes it."""

    def __init__(self) -> None:
        super().__init__()
        self.block: int | None = None
        self.maxima: dict[int, list[Tensor]] = defaultdict(list)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.block is not None and function is F.scaled_dot_product_attention:
            self.maxima[self.block].append(_logits(*args, **kwargs).max())
        elif (
            self.block is not None and function in SOFTMAXES and args and args[0].ndim > 2
        ):  # a router's has two
            self.maxima[self.block].append(args[0].max().float())
        return function(*args, **kwargs)


def _logits(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """What `F.scaled_dot_product_attention` takes the softmax of."""
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
    logits = (query @ key.mT).float() * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).tril()
    if attn_mask is None:
        return logits
    return logits.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else logits + attn_mask


def _first_tokens(batch: Batch) -> Batch:
    lengths: list[int] = []
    for length in batch.lengths:
        if room := PROBE_TOKENS - sum(lengths):
            lengths.append(min(length, room))
    return Batch(batch.tokens[: sum(lengths)], tuple(lengths))


def _local(tensor: Any) -> Tensor:
    """This process's shard, under FSDP."""
    return getattr(tensor, "_local_tensor", tensor).detach()
