"""Embedding rows for tokens that were added to a trained model's tokenizer."""

import torch
from torch import nn

from lmexp.data.template import END_OF_TURN
from lmexp.data.tokenizer import Tokenizer
from lmexp.models.base import LanguageModel
from lmexp.runtime.seeds import derive_seed

NOISE = 0.1  # of the old rows' standard deviation


@torch.no_grad()
def grow_embeddings(model: LanguageModel, old: Tokenizer, new: Tokenizer, seed: int) -> None:
    """New rows start at the old ones' mean, but end-of-turn at end-of-text. Spare rows are used first."""
    if len(new) <= len(old):
        return
    generator = torch.Generator().manual_seed(derive_seed(seed, "new tokens"))
    size, tied = max(len(new), model.vocab_size), model.head.weight is model.embedding.weight
    end_of_turn = new.backend.get_vocab()[END_OF_TURN]
    layers: list[nn.Embedding | nn.Linear] = [model.embedding] if tied else [model.embedding, model.head]
    for layer in layers:
        known = layer.weight[: len(old)]
        weight = torch.cat([layer.weight, known.new_zeros(size - len(layer.weight), known.shape[1])])
        noise = torch.randn(len(new) - len(old), known.shape[1], generator=generator)
        weight[len(old) : len(new)] = known.mean(0) + NOISE * known.std(0) * noise
        if end_of_turn >= len(old):
            weight[end_of_turn] = known[old.end_id]
        layer.weight = nn.Parameter(weight)
    if tied:
        model.head.weight = model.embedding.weight
    model.config["vocab_size"] = model.embedding.num_embeddings = model.head.out_features = size
