"""A Llama's pass over one token as a CUDA graph, since launching its kernels takes longer
than running them. A graph needs fixed shapes, so it attends over the whole cache under a mask.
"""

from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lmexp.data.batch import Batch
from lmexp.kernels.attention import attention
from lmexp.models.layers import RMSNorm, WeightlessRMSNorm
from lmexp.models.llama.attention import Attention, KVCache
from lmexp.models.llama.model import Llama
from lmexp.models.parts import MLPS, part_classes
from lmexp.models.rotary import rotation_at

Replay = Callable[[Tensor], Tensor]
# A user's part may branch on its input, as a router does, and a graph would repeat the first token's branch.
KNOWN_PARTS = {Attention, *MLPS.values(), RMSNorm, WeightlessRMSNorm}


class GraphedStep:
    def __init__(self, model: Llama) -> None:
        self.model, self.frequencies = model, model.rotary[0].to(model.device)
        self._graphs: WeakKeyDictionary[KVCache, Replay] = WeakKeyDictionary()

    @staticmethod
    def suits(model: Llama) -> bool:
        return model.cache_like.is_cuda and part_classes(model) <= KNOWN_PARTS

    def takes(self, batch: Batch) -> bool:
        return len(batch.tokens) == 1

    def __call__(self, batch: Batch, caches: Sequence[KVCache], rows: Sequence[int]) -> Tensor:
        [cache] = caches
        position = cache.reserve(1)
        inputs = torch.tensor([[int(batch.tokens)], [position]]).to(self.model.device)
        if cache not in self._graphs:
            cache.stored[..., position:, :] = 0  # a mask does not hide the NaN that unused memory may hold
            self._graphs[cache] = capture(partial(self._logits, cache.stored), inputs)
        return self._graphs[cache](inputs)

    def _logits(self, stored: Tensor, inputs: Tensor) -> Tensor:
        model, (token, position) = self.model, inputs
        rotation = rotation_at(position, self.frequencies, model.rotary[1])
        distance = position - torch.arange(stored.shape[-2], device=position.device)[None]
        masks = {window: (distance >= 0) & (distance < (window or 1 << 62)) for window in set(model.windows)}

        def attend(query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None) -> Tensor:
            return _attend(stored[layer], position, masks[window], query, key, value)

        return model.head_logits(model.run_blocks(model.input_states(token), rotation, attend))


def capture(compute: Replay, example: Tensor) -> Replay:
    """`compute` runs once more beforehand, to let libraries allocate, so it must be repeatable."""
    inputs = example.clone()
    graph = torch.cuda.CUDAGraph()
    side = torch.cuda.Stream(example.device)
    side.wait_stream(torch.cuda.current_stream(example.device))
    with torch.cuda.stream(side):
        compute(inputs)
    torch.cuda.current_stream(example.device).wait_stream(side)
    # Other threads, such as the one that pins a training run's next batch, may go on calling CUDA.
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        output = compute(inputs)

    def replay(given: Tensor) -> Tensor:
        inputs.copy_(given)
        graph.replay()
        return output.clone()

    return replay


def _attend(
    layer: Tensor, position: Tensor, visible: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    keys, values = layer
    keys.index_copy_(2, position, key[:, :, None])
    values.index_copy_(2, position, value[:, :, None])
    rows = query.view(1, key.shape[1], -1, query.shape[-1])  # heads that share their keys
    return attention(rows, keys, values, visible).reshape(query.shape)
