"""From a model with an adapter or with quantized layers to a plain one, which computes with the same weights."""

import torch
from torch import Tensor, nn

from lmexp.kernels.matmul import Linear
from lmexp.models.adapters.layers import LoraLinear, float_weight, is_tied
from lmexp.models.base import LanguageModel
from lmexp.models.quantized import QuantizedLinear


@torch.no_grad()
def merge(model: LanguageModel) -> LanguageModel:
    """In place, and in float: rounding to 4 bits would lose most of an update."""
    tied = is_tied(model)
    for name, layer in model.blocks.named_modules():
        if isinstance(layer, LoraLinear | QuantizedLinear) and not name.endswith(".base"):
            model.blocks.set_submodule(name, _linear(float_weight(layer), layer.bias))
    if not isinstance(model.embedding, nn.Embedding):
        model.embedding = nn.Embedding.from_pretrained(float_weight(model.embedding).contiguous())
        model.config["vocab_size"] = model.vocab_size
    if not isinstance(model.head, nn.Linear):
        model.head = _linear(model.embedding.weight if tied else float_weight(model.head), model.head.bias)
    if tied:
        model.head.weight = model.embedding.weight
    model.adapter_base = None
    return model.requires_grad_(True)


def _linear(weight: Tensor, bias: Tensor | None) -> Linear:
    with torch.device("meta"):
        layer = Linear(weight.shape[1], len(weight))
    layer.weight = nn.Parameter(weight.contiguous())
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer
