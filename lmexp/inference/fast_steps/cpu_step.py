"""A Llama's pass over a few tokens on a CPU, where torch's cost for each call would outweigh the work.

It lists what `Llama.hidden_states` and the head do as operations for `kernels.cpu.decode`, on the same weights
and caches.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmexp.data.batch import Batch
from lmexp.kernels.cpu import decode
from lmexp.kernels.cpu.matmul import FEW_TOKENS, TILE_TOKENS
from lmexp.kernels.cpu.simd import LANES
from lmexp.kernels.matmul import Linear
from lmexp.kernels.packed import CpuTiles
from lmexp.models.adapters.layers import LoraLinear, linear_layers, unwrapped
from lmexp.models.base import soft_capped
from lmexp.models.layers import RMSNorm, SwiGLU, WeightlessRMSNorm
from lmexp.models.llama.attention import Attention
from lmexp.models.llama.cache import BLOCK_TOKENS, KVCache
from lmexp.models.llama.model import Llama
from lmexp.models.parts import part_classes
from lmexp.models.quantized import INPUT_LEVELS, Int4Linear, Int8Linear
from lmexp.models.rotary import rotation_at

KNOWN_PARTS = {Attention, SwiGLU, RMSNorm, WeightlessRMSNorm}
BUFFERS = RESIDUAL, NORMED, QUERY, KEY, VALUE, GATE, UP, LOW_RANK = range(8)
LOGITS = len(BUFFERS)
Operation = dict[str, Any]  # fields of decode.OPERATION


class CpuStep:
    def __init__(self, model: Llama) -> None:
        self.model = model
        self._held: list[Tensor] = []  # keeps alive the tensors that the operations point to
        self._rotations = np.empty((0, 2, model.head_dim), np.float32)
        self._blocks = _table(op for layer in range(len(model.blocks)) for op in self._block(layer))
        self._head = None  # torch computes one that has rows of an adapter
        if _has_kernel(model.head):
            self._head = _table(
                [self._norm(model.norm, RESIDUAL, NORMED), *self._linear(model.head, NORMED, LOGITS)]
            )
        self._widest = int(self._blocks["rows"].max())
        self._heads = int(self._blocks["width"].max()) // model.head_dim  # at most
        layers = map(unwrapped, linear_layers(model).values())
        self._most_tokens = min(map(_most_tokens, layers))

    @staticmethod
    def suits(model: Llama) -> bool:
        layers = [each for name, each in model.named_modules() if name.endswith("_proj")]
        return (
            part_classes(model) <= KNOWN_PARTS
            and model.cache_like.is_cpu
            and model.cache_like.dtype == torch.float32
            and all(map(_has_kernel, [unwrapped(model.head), *layers]))
        )

    def takes(self, batch: Batch, caches: Sequence[KVCache]) -> bool:
        return len(batch.tokens) <= self._most_tokens

    def __call__(self, batch: Batch, caches: Sequence[KVCache], rows: Sequence[int]) -> Tensor:
        """The logits after the tokens at `rows`."""
        tokens = self._reserve(batch, caches)
        x = self.model.input_states(batch.tokens).numpy()
        buffers = [x, *np.empty((len(BUFFERS) - 1, len(x) * self._widest), np.float32)]
        decode.run(self._blocks, buffers, tokens, self._rotations, self._heads)
        if self._head is None or len(rows) > _most_tokens(self.model.head):
            return self.model.head_logits(self.model.norm(torch.from_numpy(x[rows])))
        logits = np.empty((len(rows), self.model.vocab_size), np.float32)
        if len(rows):
            decode.run(self._head, [x[rows], *buffers[1:], logits], tokens[rows], self._rotations)
        return soft_capped(torch.from_numpy(logits), self.model.config["logit_softcap"])

    def _reserve(self, batch: Batch, caches: Sequence[KVCache]) -> np.ndarray:
        """Each token's place in its cache. The table of rotations grows to cover them."""
        tokens = []
        for cache, count in zip(caches, batch.lengths, strict=True):
            first = cache.reserve(count)
            sequence = cache.pool.stored.data_ptr(), cache.pool.stored.shape[3], cache.blocks.ctypes.data
            tokens += [(*sequence, first + index) for index in range(count)]
            if cache.length > len(self._rotations):
                positions = torch.arange(2 * cache.length)
                self._rotations = rotation_at(positions, *self.model.rotary)[:, :, 0].contiguous().numpy()
        return np.array(tokens, decode.TOKEN)

    def _block(self, layer: int) -> Iterator[Operation]:
        model, block = self.model, self.model.get_submodule(f"blocks.{layer}")
        attention: Any = block.attention
        mlp: Any = block.mlp
        heads = {"group_size": model.head_dim, "kv_heads": model.kv_heads, "cache_index": 2 * layer}
        heads["block_tokens"] = BLOCK_TOKENS
        query = heads | {"source": QUERY, "width": attention.q_proj.out_features}
        key = heads | {"source": KEY, "width": attention.k_proj.out_features}
        at_once = {"waits": False}  # it does not depend on the operation before

        yield self._norm(block.attention_norm, RESIDUAL, NORMED)
        yield from self._linear(attention.q_proj, NORMED, QUERY)
        yield from self._linear(attention.k_proj, NORMED, KEY, waits=False)
        yield from self._linear(attention.v_proj, NORMED, VALUE, waits=False)
        if attention.q_norm:
            yield self._norm(attention.q_norm, QUERY, QUERY, query["width"])
            yield self._norm(attention.k_norm, KEY, KEY, key["width"]) | at_once
        yield key | {"kind": decode.ROTATE}
        yield query | {"kind": decode.ROTATE} | at_once
        yield key | {"kind": decode.STORE}
        yield key | {"kind": decode.STORE, "source": VALUE, "cache_index": 2 * layer + 1} | at_once
        yield query | {"kind": decode.ATTEND, "window": model.windows[layer] or 0}
        yield from self._linear(attention.o_proj, QUERY, RESIDUAL, adds=True)

        hidden = mlp.up_proj.out_features
        yield self._norm(block.mlp_norm, RESIDUAL, NORMED)
        yield from self._linear(mlp.gate_proj, NORMED, GATE)
        yield from self._linear(mlp.up_proj, NORMED, UP, waits=False)
        yield {"kind": decode.GATE, "source": GATE, "target": UP, "width": hidden, "rows": hidden}
        yield from self._linear(mlp.down_proj, UP, RESIDUAL, adds=True)

    def _norm(self, norm: Any, source: int, target: int, width: int | None = None) -> Operation:
        assert isinstance(norm, RMSNorm)
        size = len(norm.weight)
        return {
            "kind": decode.NORM,
            "source": source,
            "target": target,
            "width": width or size,
            "rows": width or size,
            "group_size": size,
            "weight": self._address(norm.weight),
            "eps": norm.eps,
        }

    def _linear(
        self, layer: Any, source: int, target: int, waits: bool = True, adds: bool = False
    ) -> Iterator[Operation]:
        """An adapter's weights are read where they are, so the step follows them as they train."""
        if not isinstance(layer, LoraLinear):
            yield self._matmul(layer, source, target) | {"waits": waits, "adds": adds}
            return
        rank, inputs, outputs = len(layer.lora_A), layer.in_features, layer.out_features
        down = {
            "kind": decode.FLOAT_MATMUL,
            "source": source,
            "target": LOW_RANK,
            "width": inputs,
            "rows": rank,
        }
        up = {
            "kind": decode.FLOAT_MATMUL,
            "source": LOW_RANK,
            "target": target,
            "width": rank,
            "rows": outputs,
        }
        scales = self._address(torch.full((rank,), float(layer.scale)))
        yield down | {"weight": self._address(layer.lora_A), "scales": scales}
        yield self._matmul(layer.base, source, target) | {"waits": False, "adds": adds}
        yield up | {"weight": self._address(layer.lora_B), "adds": True}

    def _matmul(self, layer: Any, source: int, target: int) -> Operation:
        shared = {
            "source": source,
            "target": target,
            "width": layer.in_features,
            "rows": layer.out_features,
            "bias": self._address(layer.bias),
        }
        if isinstance(layer, Int4Linear):
            return shared | self._int4(layer)
        if isinstance(layer, Int8Linear):
            return shared | self._int8(layer)
        return shared | {"kind": decode.FLOAT_MATMUL, "weight": self._address(layer.weight)}

    def _int8(self, layer: Int8Linear) -> Operation:
        step = 0.0 if layer.input_scale is None else layer.input_scale.item()
        return {
            "kind": decode.INT8_MATMUL if step or layer.dynamic else decode.INT8_WEIGHT_MATMUL,
            "weight": self._address(layer.values),
            "scales": self._address(layer.scales),
            "input_step": step,
            "input_levels": INPUT_LEVELS,
        }

    def _int4(self, layer: Int4Linear) -> Operation:
        """The weights stay where they are. Only the ranges are copied, into the order in which they are read."""
        assert isinstance(layer.layout, CpuTiles)
        order = layer.layout.rows_of_bytes(layer.ranges.shape[1]).view(-1, LANES, 2)  # (strips, lanes, 2)
        scales, offsets = (each[:, order].transpose(0, 1) for each in layer.ranges.unbind(2))
        return {
            "kind": decode.INT4_MATMUL,
            "weight": self._address(layer.values),
            "scales": self._address(scales),
            "offsets": self._address(None if layer.grid.symmetric else offsets),
            "row_order": self._address(order.mT.int()),
            "tile_bytes": layer.layout.rows // 2,
            "group_size": layer.grid.group_size,
            "input_levels": 127,
        }

    def _address(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        self._held.append(tensor.detach().contiguous())
        return self._held[-1].data_ptr()


def _has_kernel(layer: Any) -> bool:
    if type(layer) is LoraLinear:
        weights = layer.lora_A, layer.lora_B
        return _has_kernel(layer.base) and all(
            each.dtype == torch.float32 and each.is_contiguous() for each in weights
        )
    if type(layer) is Int4Linear:
        return isinstance(layer.layout, CpuTiles) and not layer.compute_dtype
    return type(layer) is Linear or (type(layer) is Int8Linear and not layer.compute_dtype)


def _most_tokens(layer: Any) -> float:
    """Beyond this many, torch's matmul is faster."""
    if isinstance(layer, Int4Linear):
        return math.inf
    return TILE_TOKENS if isinstance(layer, Linear) else FEW_TOKENS


def _table(operations: Iterable[Operation]) -> np.ndarray:
    complete = ({"waits": True} | each for each in operations)
    rows = [tuple(each.get(name, 0) for name in decode.OPERATION.names or ()) for each in complete]
    return np.array(rows, decode.OPERATION)
