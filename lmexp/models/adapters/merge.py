"""Turns a model with an adapter or quantized layers into a plain float model with the same effective weights."""

import torch
from torch import nn

from lmexp.kernels.matmul import Linear
from lmexp.models.adapters.layers import LoraLinear, float_weight, is_tied
from lmexp.models.base import LanguageModel
from lmexp.models.quantized import QuantizedLinear


@torch.no_grad()
def merge(model: LanguageModel) -> LanguageModel:
    """Merges in place. The result is float, since rounding it to 4 bits would lose most of the adapter's update."""
    tied = is_tied(model)
    for name, layer in model.blocks.named_modules():
        if isinstance(layer, LoraLinear | QuantizedLinear) and not name.endswith(".base"):
            model.blocks.set_submodule(name, Linear.from_weights(float_weight(layer), layer.bias))
    if not isinstance(model.embedding, nn.Embedding):
        model.embedding = nn.Embedding.from_pretrained(float_weight(model.embedding).contiguous())
        model.config["vocab_size"] = model.vocab_size
    if not isinstance(model.head, nn.Linear):
        weight = model.embedding.weight if tied else float_weight(model.head)
        model.head = Linear.from_weights(weight, model.head.bias)
    if tied:
        model.head.weight = model.embedding.weight
    model.adapter_base = None
    return model.requires_grad_(True)
