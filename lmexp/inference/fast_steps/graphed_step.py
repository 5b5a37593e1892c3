"""A Llama's pass over a few tokens of each sequence as a CUDA graph, since launching its kernels takes longer
than running them. A graph needs fixed shapes, so the tokens and their keys are padded to powers of 2.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmexp.data.batch import Batch
from lmexp.models.layers import RMSNorm, WeightlessRMSNorm
from lmexp.models.llama.attention import Attention
from lmexp.models.llama.cache import BLOCK_TOKENS, KVCache
from lmexp.models.llama.cached_attention import (
    FEW_QUERIES,
    MAX_GATHERED,
    block_tables,
    gathered_attention,
    store,
    visible_keys,
)
from lmexp.models.llama.model import Llama
from lmexp.models.parts import MLPS, part_classes
from lmexp.models.rotary import rotation_at
from lmexp.runtime.hardware import upload

Replay = Callable[[Tensor], Tensor]
# A user's part may branch on its input, as a router does, and a graph would repeat the first token's branch.
KNOWN_PARTS = {Attention, *MLPS.values(), RMSNorm, WeightlessRMSNorm}
MAX_TOKENS = 1024
FEWEST_KEYS = 256


class GraphedStep:
    def __init__(self, model: Llama) -> None:
        self.model, self.frequencies = model, model.rotary[0].to(model.device)
        self._graphs: dict[tuple[int, int], Replay] = {}  # by tokens and keys
        self._stored: Tensor | None = None  # the pool's memory, which the graphs point to
        self._shared: dict[str, Any] = {}

    @staticmethod
    def suits(model: Llama) -> bool:
        return model.cache_like.is_cuda and part_classes(model) <= KNOWN_PARTS

    def takes(self, batch: Batch, caches: Sequence[KVCache]) -> bool:
        tokens, keys = _padded_shape(batch, caches)
        is_small = (
            max(batch.lengths) <= FEW_QUERIES and tokens <= MAX_TOKENS and tokens * keys <= MAX_GATHERED
        )
        return is_small and all(cache.pool is caches[0].pool for cache in caches)

    def __call__(self, batch: Batch, caches: Sequence[KVCache], rows: Sequence[int]) -> Tensor:
        shape = tokens, keys = _padded_shape(batch, caches)
        positions = batch.positions([c.reserve(n) for c, n in zip(caches, batch.lengths, strict=True)])
        tables = block_tables(caches, keys).repeat(batch.lengths, axis=0)
        inputs = np.column_stack([batch.tokens.numpy(), positions.numpy(), tables])
        # Padding repeats the last token, and so stores that token's keys once more.
        inputs = np.pad(inputs, [(0, tokens - len(inputs)), (0, 0)], "edge")
        given = upload(torch.from_numpy(inputs), self.model.device)

        stored = caches[0].pool.stored
        if stored is not self._stored:
            self._graphs, self._stored, self._shared = {}, stored, {}
        if shape not in self._graphs:
            self._graphs[shape] = capture(partial(self._logits, stored), given, self._shared)
        wanted = upload(torch.tensor(rows), self.model.device)
        return self._graphs[shape](given).index_select(0, wanted)

    def _logits(self, stored: Tensor, inputs: Tensor) -> Tensor:
        """A row of `inputs` has a token, its position, and its sequence's table of blocks."""
        model, tokens, positions, tables = self.model, inputs[:, 0], inputs[:, 1:2], inputs[:, 2:]
        keys = tables.shape[1] * BLOCK_TOKENS
        # Later places repeat the token's own, since a mask would not hide a NaN in unused memory.
        places = torch.arange(keys, device=inputs.device).minimum(positions)
        slots = tables.gather(1, places // BLOCK_TOKENS) * BLOCK_TOKENS + places % BLOCK_TOKENS
        masks = {window: visible_keys(positions, keys, window) for window in set(model.windows)}

        def attend(query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None) -> Tensor:
            store(stored[layer], slots[:, -1], key, value)
            return gathered_attention(query[:, None], stored[layer], slots, masks[window])[:, 0]

        rotation = rotation_at(positions[:, 0], self.frequencies, model.rotary[1])
        return model.head_logits(model.run_blocks(model.input_states(tokens), rotation, attend))


def _padded_shape(batch: Batch, caches: Sequence[KVCache]) -> tuple[int, int]:
    keys = max(cache.length + count for cache, count in zip(caches, batch.lengths, strict=True))
    return _power_of_two(len(batch.tokens)), _power_of_two(max(keys, FEWEST_KEYS))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def capture(compute: Replay, example: Tensor, shared: dict[str, Any]) -> Replay:
    """`compute` runs once more beforehand, to let libraries allocate, so it must be repeatable.

    Graphs with the same `shared` use the same memory, so a result lasts only until the next replay of any.
    """
    if not shared:
        shared.update(stream=torch.cuda.Stream(example.device), pool=torch.cuda.graph_pool_handle())
    inputs, graph, side = example.clone(), torch.cuda.CUDAGraph(), shared["stream"]
    side.wait_stream(torch.cuda.current_stream(example.device))
    with torch.cuda.stream(side):
        compute(inputs)
    torch.cuda.current_stream(example.device).wait_stream(side)
    # Other threads, such as the one that pins a training run's next batch, may go on calling CUDA.
    with torch.cuda.graph(graph, **shared, capture_error_mode="thread_local"):
        output = compute(inputs)

    def replay(given: Tensor) -> Tensor:
        inputs.copy_(given)
        graph.replay()
        return output

    return replay
