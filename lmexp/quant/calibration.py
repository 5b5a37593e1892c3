"""Running data through a model one block at a time, and what that tells of each layer's inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.kernels.matmul import linear
from lmexp.models.base import LanguageModel

HESSIAN_STRIP = 384  # rows of its upper triangle in one matmul


@dataclass
class _Call:
    x: Tensor | None  # None until the block before has been quantized and run
    context: tuple[Any, ...]
    options: dict[str, Any]


class BlockInputs:
    """Each block's calls, recorded once, so that it can be run alone on the output of quantized blocks.

    Whatever a call takes besides the hidden states stays the float model's: for XoneLM, the memory and
    the previous chunk's latents.
    """

    def __init__(self, model: LanguageModel, batches: Iterable[Batch]) -> None:
        self._calls: list[list[_Call]] = [[] for _ in model.blocks]
        self._last: tuple[int, int, Any] = -1, -1, None  # block, call, output
        # Where a block's context does not depend on the other blocks, they need not run yet.
        idle = (lambda x, *_: (x, None)) if model.architecture.blocks_are_independent else None
        for index, block in enumerate(model.blocks):
            block.forward = partial(self._record, index, idle or block.forward)
        for batch in batches:
            model.hidden_states(batch.to(model.device))
        for block in model.blocks:
            del block.forward

    def run(self, index: int, block: nn.Module) -> None:
        for call in self._calls[index]:
            block(call.x, *call.context, **call.options)

    def advance(self, index: int, block: nn.Module) -> None:
        """Give the block's outputs to the next one, and let go of its inputs."""
        following = self._calls[index + 1] if index + 1 < len(self._calls) else []
        for call, after in zip(self._calls[index], following, strict=False):
            if after.x is None:
                after.x = _hidden(block(call.x, *call.context, **call.options))
            call.x = None
        self._calls[index] = []

    def _record(
        self, index: int, forward: Callable[..., Any], x: Tensor, *context: Any, **options: Any
    ) -> Any:
        calls = self._calls[index]
        follows = self._last[:2] == (index - 1, len(calls)) and self._last[2] is x
        output = forward(x, *context, **options)
        self._last = index, len(calls), _hidden(output)
        calls.append(_Call(None if follows else x, context, options))
        return output


def _hidden(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


class InputStatistics:
    """Of the input that some layers share. Means are over tokens, for each channel."""

    def __init__(self, width: int, device: torch.device, with_hessian: bool) -> None:
        self.layers: list[str] = []
        self.tokens = 0
        # Sums stand in for means: no solver depends on a common factor.
        self.magnitude, self.square, self.peak = torch.zeros(3, width, device=device)
        self._upper = torch.zeros(width, width, device=device) if with_hessian else None

    def add(self, x: Tensor) -> None:
        x = x.flatten(0, -2).float()
        if not len(x):  # an expert that no token of this batch was routed to
            return
        magnitudes = x.abs()
        self.tokens += len(x)
        self.magnitude += magnitudes.sum(0)
        self.peak = torch.maximum(self.peak, magnitudes.amax(0))
        self.square += magnitudes.square_().sum(0)
        if self._upper is not None:
            channels = x.T.contiguous()
            for start in range(0, len(channels), HESSIAN_STRIP):
                strip = slice(start, start + HESSIAN_STRIP)
                self._upper[strip, start:] += linear(channels[strip], channels[start:])

    def hessian(self) -> Tensor:
        """Σ x xᵀ"""
        assert self._upper is not None
        return self._upper.triu() + self._upper.triu(1).T

    def divide(self, scales: Tensor) -> None:
        """As if each channel of the input had been divided by its scale."""
        self.magnitude = self.magnitude / scales
        self.peak = self.peak / scales
        self.square = self.square / scales**2
        if self._upper is not None:
            self._upper /= scales[:, None] * scales


@contextmanager
def watching(layers: dict[str, Any], see: Callable[[str, Tensor, Tensor], None]) -> Iterator[None]:
    """Calls `see(name, input, output)` after each call of a layer."""
    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(lambda _, x, y, name=name: see(name, x[0], y)))
        yield


def observe(layers: dict[str, Any], run: Callable[[], object], with_hessian: bool) -> list[InputStatistics]:
    """What the layers are fed during `run`. Those that read the same tensor, as q, k and v do, share one entry."""
    by_layer: dict[str, InputStatistics] = {}
    last: list[Any] = [None, None]  # the latest input and its statistics

    def see(name: str, x: Tensor, _: Tensor) -> None:
        if name not in by_layer:
            by_layer[name] = last[1] if x is last[0] else InputStatistics(x.shape[-1], x.device, with_hessian)
            by_layer[name].layers.append(name)
        if by_layer[name].layers[0] == name:
            by_layer[name].add(x)
        last[:] = x, by_layer[name]

    with watching(layers, see):
        run()
    for name in layers:
        if name not in by_layer:
            raise UserError(f"No calibration data reached {name}. Add it to quant.skip.")
        if not by_layer[name].square.isfinite().all():
            raise UserError(
                f"The inputs of {name} are not finite. Load the model in fp32, or use an earlier one."
            )
    return list(dict.fromkeys(by_layer.values()))


def batches_of(data: Any, model: LanguageModel, max_tokens: int) -> list[Batch]:
    """From token ids: one document, several of any lengths, or (documents, length) arrays."""
    context = model.max_positions or 2**62
    documents = [
        ids[start : start + context] for ids in _documents(data) for start in range(0, len(ids), context)
    ]
    if not documents:
        raise UserError("calibration_data is empty. Give token ids of text like that the model will see.")
    if not all(0 <= min(ids) <= max(ids) < model.vocab_size for ids in documents):
        raise UserError(
            f"calibration_data has ids outside 0…{model.vocab_size - 1}. Use the model's tokenizer."
        )
    groups: list[list[Sequence[int]]] = [[]]
    for ids in documents:
        if groups[-1] and sum(map(len, groups[-1])) + len(ids) > max_tokens:
            groups.append([])
        groups[-1].append(ids)
    return [Batch.from_documents(group) for group in groups]


def _documents(data: Any) -> Iterator[list[int]]:
    data = data.tolist() if hasattr(data, "tolist") else data
    if isinstance(data, str | bytes | dict) or not isinstance(data, Iterable):
        raise UserError(
            f"calibration_data must hold token ids, not {type(data).__name__}. Encode the text first."
        )
    items = [item.tolist() if hasattr(item, "tolist") else item for item in data]
    if all(isinstance(item, int) for item in items):
        yield items
    else:
        for item in items:
            yield from _documents(item)
