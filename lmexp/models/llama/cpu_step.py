"""A Llama's pass over a few tokens on an x86 CPU, where torch's cost for each call would outweigh the work.

It computes what `Llama.hidden_states` and the head do, on the same weights and caches.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lmexp.data.batch import Batch
from lmexp.kernels import decode_cpu as kernels
from lmexp.kernels import jit
from lmexp.kernels.matmul import Linear
from lmexp.kernels.packed import CpuTiles
from lmexp.models.layers import RMSNorm
from lmexp.models.llama.attention import KVCache
from lmexp.models.llama.model import Llama
from lmexp.models.quantized import INPUT_LEVELS, Int4Linear, Int8Linear
from lmexp.models.rotary import rotation_at

MOST_TOKENS = 16  # beyond this, torch's matrix products win
Layer = Callable[[np.ndarray], np.ndarray]


class _Block(NamedTuple):
    attention_norm: Layer
    q_proj: Layer
    k_proj: Layer
    v_proj: Layer
    q_norm: Layer
    k_norm: Layer
    o_proj: Layer
    mlp_norm: Layer
    gate_proj: Layer
    up_proj: Layer
    down_proj: Layer


class CpuStep:
    def __init__(self, model: Llama) -> None:
        self.model, self.norm, self.head = model, _layer(model.norm), _layer(model.head)
        self.blocks = []
        for block in model.blocks:
            parts = {name.rpartition(".")[2]: module for name, module in block.named_modules()}
            self.blocks.append(_Block(*(_layer(parts.get(name)) for name in _Block._fields)))

    @staticmethod
    def suits(model: Llama) -> bool:
        layers = [each for name, each in model.named_modules() if name.endswith(("_proj", "head"))]
        return (
            model.norm.weight.is_cpu
            and model.norm.weight.dtype == torch.float32
            and all(map(_has_kernel, [model.head, *layers]))
        )

    def takes(self, batch: Batch) -> bool:
        return len(batch.tokens) <= MOST_TOKENS

    @np.errstate(all="ignore")  # the decoder reports logits that are not finite
    def __call__(self, batch: Batch, caches: Sequence[KVCache], rows: Sequence[int]) -> Tensor:
        """The logits after the tokens at `rows`."""
        jit.use_torch_threads()
        model, ends = self.model, np.cumsum(batch.lengths).tolist()
        x = model.embedding(batch.tokens).numpy()
        rotation = rotation_at(batch.positions([each.length for each in caches]), *model.rotary)[
            :, :, 0
        ].numpy()
        documents = [
            (slice(end - count, end), each.reserve(count), each.stored.numpy())
            for each, count, end in zip(caches, batch.lengths, ends, strict=True)
        ]
        for layer, (block, window) in enumerate(zip(self.blocks, model.windows, strict=True)):
            normed = block.attention_norm(x)
            query, key = block.q_norm(block.q_proj(normed)), block.k_norm(block.k_proj(normed))
            value = block.v_proj(normed)
            kernels.rotate(query, rotation)
            kernels.rotate(key, rotation)
            for own, length, stored in documents:
                keys, values = stored[layer, 0, 0], stored[layer, 1, 0]
                kernels.attend(query[own], key[own], value[own], keys, values, length, window or 1 << 62)
            x += block.o_proj(query)
            normed = block.mlp_norm(x)
            gates = block.gate_proj(normed)
            x += block.down_proj(kernels.gate(gates, np.exp(-gates), block.up_proj(normed)))
        return torch.from_numpy(self.head(self.norm(x[rows])))


def _has_kernel(layer: Any) -> bool:
    if type(layer) is Int4Linear:
        return isinstance(layer.layout, CpuTiles) and not layer.layout.adjacent and not layer.compute_dtype
    return type(layer) is Linear or (type(layer) is Int8Linear and not layer.compute_dtype)


def _layer(module: nn.Module | None) -> Layer:
    """On views of the module's tensors, so nothing is copied."""
    if module is None:
        return lambda x: x
    if isinstance(module, RMSNorm):
        weight, eps = _view(module.weight), module.eps
        return lambda x: kernels.rms_norm(x, weight, eps)
    if isinstance(module, Int4Linear):
        multiply = _int4(module)
    elif isinstance(module, Int8Linear):
        multiply = _int8(module)
    else:
        multiply = partial(kernels.product, weight=_view(module.weight))
    if module.bias is None:
        return multiply
    bias = _view(module.bias)
    return lambda x: multiply(x) + bias


def _int4(layer: Int4Linear) -> Layer:
    assert isinstance(layer.layout, CpuTiles)
    tiles, rows = _view(layer.layout.tiles(layer.values)), layer.out_features
    ranges = _view(layer.ranges.view(torch.uint32)[..., 0])
    return lambda x: np.ascontiguousarray(kernels.int4_product(x, tiles, ranges)[:, :rows])


def _int8(layer: Int8Linear) -> Layer:
    values, scales = _view(layer.values), _view(layer.scales)
    step = 0.0 if layer.input_scale is None else layer.input_scale.item()
    if not step and not layer.dynamic:
        return lambda x: kernels.product(x, values) * scales
    return lambda x: kernels.product(kernels.round_to_int8(x, step, INPUT_LEVELS), values) * scales


def _view(tensor: Any) -> np.ndarray:
    return tensor.detach().contiguous().numpy()
