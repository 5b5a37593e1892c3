"""The layers of an adapter. Each wraps a frozen `base` layer, which may be quantized.

LoRA (Hu et al., 2021) trains W + (alpha / rank)·BA in place of W. With W of (1536, 576) and a rank of 16, A is
(16, 576) and B is (1536, 16): 4% as many numbers. B starts at zero, so training starts from the base model.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmexp.kernels.matmul import add_linear, linear
from lmexp.models.quantized import QuantizedEmbedding, QuantizedLinear


class LoraLinear(nn.Module):
    parameter_role = "adapter"

    def __init__(self, base: Any, a: Tensor, b: Tensor, scale: float, dropout: float = 0.0) -> None:
        super().__init__()
        self.base, self.scale, self.dropout = base, scale, dropout
        self.in_features, self.out_features = base.in_features, base.out_features
        self.lora_A = nn.Parameter(a)  # (rank, in)
        self.lora_B = nn.Parameter(b)  # (out, rank)

    def forward(self, x: Tensor) -> Tensor:
        dropped = F.dropout(x, self.dropout) if self.training and self.dropout else x
        low_rank = linear(dropped, self.lora_A) * self.scale
        return add_linear(self.base(x), low_rank, self.lora_B)

    @property
    def weight(self) -> Tensor:
        """For merging, and for a model that reads a weight instead of calling its layer, as XoneLM does."""
        return float_weight(self.base) + self.scale * self.lora_B @ self.lora_A

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias


class TrainedRows(nn.Module):
    """An embedding or a head in which `rows` replace those of some ids. The ids may lie beyond the base's."""

    def __init__(self, base: Any, ids: list[int], rows: nn.Parameter) -> None:
        super().__init__()
        self.base, self.token_ids, self.rows = base, ids, rows
        self.base_size: int = getattr(base, "num_embeddings", None) or base.out_features
        self.size = max(self.base_size, max(ids) + 1)
        self.ids: Tensor = nn.Buffer(torch.tensor(ids), persistent=False)

    def whole_weight(self) -> Tensor:
        grown = F.pad(float_weight(self.base), (0, 0, 0, self.size - self.base_size))
        return grown.index_copy(0, self.ids, self.rows.to(grown.dtype))


class TrainedEmbedding(TrainedRows):
    parameter_role = "embedding"

    def __init__(self, base: Any, ids: list[int], rows: nn.Parameter) -> None:
        super().__init__(base, ids, rows)
        self.num_embeddings, self.embedding_dim = self.size, base.embedding_dim
        places = torch.full((self.size,), -1).index_copy(0, self.ids, torch.arange(len(ids)))
        self.places: Tensor = nn.Buffer(places, persistent=False)  # of each id in `rows`, or −1

    def forward(self, tokens: Tensor) -> Tensor:
        places = self.places[tokens]
        frozen = self.base(tokens.clamp(max=self.base_size - 1))
        trained = F.embedding(places.clamp(min=0), self.rows)
        return torch.where(places[..., None] >= 0, trained, frozen)


class TrainedHead(TrainedRows):
    def __init__(self, base: Any, ids: list[int], rows: nn.Parameter, is_tied: bool) -> None:
        super().__init__(base, ids, rows)
        self.in_features, self.out_features = base.in_features, self.size
        self.parameter_role = "embedding" if is_tied else "head"

    def forward(self, x: Tensor) -> Tensor:
        logits = F.pad(self.base(x), (0, self.size - self.base_size))
        bias = None if self.bias is None else self.bias[self.ids]
        return logits.index_copy_(-1, self.ids, F.linear(x, self.rows, bias).to(logits.dtype))

    @property
    def bias(self) -> Tensor | None:
        return None if self.base.bias is None else F.pad(self.base.bias, (0, self.size - self.base_size))


def float_weight(layer: Any) -> Tensor:
    """The (out, in) weight that a linear layer or an embedding of any kind computes with."""
    if isinstance(layer, TrainedRows):
        return layer.whole_weight()
    if isinstance(layer, QuantizedEmbedding):
        return float_weight(layer.table)
    return layer.unpack().dequantize() if isinstance(layer, QuantizedLinear) else layer.weight


def unwrapped(layer: Any) -> Any:
    return layer.base if isinstance(layer, LoraLinear | TrainedRows) else layer


def linear_layers(model: Any) -> dict[str, Any]:
    """The blocks' linear layers of every kind. One with an adapter counts once."""
    return {
        name: layer
        for name, layer in model.blocks.named_modules(prefix="blocks")
        if isinstance(layer, nn.Linear | QuantizedLinear | LoraLinear) and not name.endswith(".base")
    }


def lora_layers(model: nn.Module) -> dict[str, LoraLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLinear)}


def is_tied(model: Any) -> bool:
    """Whether the head is the embedding's table."""
    embedding, head = unwrapped(model.embedding), unwrapped(model.head)
    if isinstance(embedding, QuantizedEmbedding):
        return embedding.table is head
    return getattr(head, "weight", None) is embedding.weight


def train_rows(model: Any, rows: dict[str, tuple[list[int], Tensor]]) -> None:
    """`rows` has the ids and their values, under "embedding" and "head". A tied head shares the embedding's."""
    tied = is_tied(model)
    if "embedding" in rows:
        ids, values = rows["embedding"]
        model.embedding = TrainedEmbedding(unwrapped(model.embedding), ids, nn.Parameter(values))
        model.architecture.grow_token_tables(model)
        if tied:
            model.head = TrainedHead(unwrapped(model.head), ids, model.embedding.rows, is_tied=True)
    if "head" in rows and not tied:
        ids, values = rows["head"]
        model.head = TrainedHead(unwrapped(model.head), ids, nn.Parameter(values), is_tied=False)
