"""Tuning an int4 model towards its float source, within its stored format.

The 4-bit levels stay as they are. Each group's scale learns a factor, and the norms their weights, on the KL to
the source's predictions.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.kernels.matmul import linear, linear_gradients
from lmexp.models.base import LanguageModel, head_loss
from lmexp.models.grids import QuantizedWeight
from lmexp.models.loss import LossWeights
from lmexp.models.quantized import Int4Linear, build_layer, quantized_layers
from lmexp.models.teacher import teacher_for
from lmexp.quant.calibration import batches_of
from lmexp.quant.journal import Journal
from lmexp.tracking import console

STEP_TOKENS = 512
SCALE_RATE, NORM_RATE = 3e-3, 3e-4  # Adam's, at the first step; they fall linearly to 0
SAVE_SECONDS = 60
KL_ALONE = LossWeights(cross_entropy=0.0, kl=1.0)


class TunedLinear(nn.Module):
    """An int4 layer whose scales learn. It computes with them rounded, as they will be stored."""

    def __init__(self, layer: Int4Linear) -> None:
        super().__init__()
        self.grid, self.start = layer.grid, layer.unpack().map(Tensor.contiguous)
        self.bias, self.compute_dtype = layer.bias, layer.compute_dtype
        self.log_factors = nn.Parameter(torch.zeros_like(self.start.scales))

    def forward(self, x: Tensor) -> Tensor:
        scales = self.start.scales * self.log_factors.exp()
        rounded = self.grid.round_scales(scales.detach()) + (scales - scales.detach())  # straight through
        output = _ScaledMatmul.apply(x.flatten(0, -2), rounded, self.start).unflatten(0, x.shape[:-1])
        return output if self.bias is None else output + self.bias

    @torch.no_grad()
    def finished(self) -> nn.Module:
        scales = self.grid.round_scales(self.start.scales * self.log_factors.exp())
        return build_layer(replace(self.start, scales=scales), self.bias, self.compute_dtype)


class _ScaledMatmul(torch.autograd.Function):
    """The float weights are made again in the backward pass, so only one layer's exist at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: Tensor, start: QuantizedWeight) -> Tensor:
        ctx.start = start
        ctx.save_for_backward(x, scales)
        return linear(x, replace(start, scales=scales).dequantize().to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, scales = ctx.saved_tensors
        weight = replace(ctx.start, scales=scales).dequantize()
        x_grad, weight_grad = linear_gradients(grad, x, weight.to(x.dtype))
        by_group = weight.mul_(weight_grad).unflatten(1, (scales.shape[1], -1)).sum(2)
        return x_grad, by_group / scales, None


@torch.enable_grad()
def distill(source: LanguageModel, model: LanguageModel, batches: Sequence[Batch], journal: Journal) -> None:
    """Changes `model`, whose blocks are quantized. A journal that has a part of this work gives the same result."""
    norms = [param for param in model.requires_grad_(False).parameters() if param.ndim == 1]
    layers = {
        name: TunedLinear(layer)
        for name, layer in quantized_layers(model).items()
        if name.startswith("blocks.") and isinstance(layer, Int4Linear)
    }
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    dtypes = {param: param.dtype for param in model.parameters()}
    for param in dtypes:  # in half precision, a norm's small steps would be rounded away
        param.data = param.data.float()
    factors = [layer.log_factors for layer in layers.values()]
    params = [*factors, *(param.requires_grad_() for param in norms)]
    optimizer = torch.optim.Adam([{"params": factors}, {"params": norms}], betas=(0.9, 0.99))

    documents = [ids for batch in batches for ids in batch.tokens.split(batch.lengths)]
    windows = batches_of(documents, model, STEP_TOKENS)
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(windows), generator=generator).tolist()
    first = _restore(journal, optimizer, params) if journal.has("tuning") else 0
    saved_at = time.monotonic()
    for step in console.track(range(first, len(order)), "Distilling step", len(order) - first):
        for group, rate in zip(optimizer.param_groups, (SCALE_RATE, NORM_RATE), strict=True):
            group["lr"] = rate * (1 - step / len(order))
        _backward(source, model, windows[order[step]])
        optimizer.step()
        optimizer.zero_grad()
        if time.monotonic() - saved_at >= SAVE_SECONDS or step + 1 == len(order):
            _save(journal, optimizer, params, step + 1)
            saved_at = time.monotonic()

    for param, dtype in dtypes.items():
        param.data = param.data.to(dtype)
    for name, layer in layers.items():
        model.set_submodule(name, layer.finished())
    model.requires_grad_(False)


def _backward(source: LanguageModel, model: LanguageModel, window: Batch) -> None:
    # Every position counts. The KL reads no target, so any will do.
    batch = replace(window, supervised=torch.arange(len(window.tokens)), targets=window.tokens)
    batch = batch.to(model.device)
    teacher = teacher_for(source, batch)
    kl, _, _ = head_loss(model, model.hidden_states(batch), batch, KL_ALONE, teacher)
    if not kl.isfinite():
        raise UserError("The model's logits are not finite. Load it in fp32, or use an earlier one.")
    (kl / STEP_TOKENS).backward()


def _save(journal: Journal, optimizer: torch.optim.Optimizer, params: Sequence[Tensor], steps: int) -> None:
    tensors = {"steps": torch.tensor(steps)}
    for index, param in enumerate(params):
        state = optimizer.state[param] | {"value": param}
        tensors |= {f"{index}.{name}": tensor for name, tensor in state.items()}
    journal.write("tuning", tensors)


@torch.no_grad()
def _restore(journal: Journal, optimizer: torch.optim.Optimizer, params: Sequence[Tensor]) -> int:
    """Returns the number of steps done."""
    tensors = journal.read("tuning", torch.device("cpu"))
    steps = int(tensors.pop("steps"))
    state: dict[int, dict[str, Tensor]] = {index: {} for index in range(len(params))}
    for key, tensor in tensors.items():
        index, _, name = key.partition(".")
        state[int(index)][name] = tensor
    for param, own in zip(params, state.values(), strict=True):
        param.copy_(own.pop("value"))
    state = {index: own for index, own in state.items() if own}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return steps
