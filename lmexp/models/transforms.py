"""Surgery on a model between its source and its training. Each transform takes a model and gives one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lmexp.checks import UserError
from lmexp.data.chat.template import END_OF_TURN
from lmexp.data.tokenizer import Tokenizer
from lmexp.models.base import LanguageModel
from lmexp.models.formats.folder import build_empty
from lmexp.models.layers import Block
from lmexp.runtime.seeds import derive_seed
from lmexp.tracking import console

Transform = Callable[[LanguageModel], LanguageModel]
NOISE = 0.1  # of the old rows' standard deviation


@torch.no_grad()
def grow_embeddings(model: LanguageModel, old: Tokenizer, new: Tokenizer, seed: int) -> LanguageModel:
    """New rows start at the old ones' mean, but end-of-turn at end-of-text. Spare rows are used first."""
    if len(new) <= len(old):
        return model
    generator = torch.Generator().manual_seed(derive_seed(seed, "new tokens"))
    size = max(len(new), model.vocab_size)
    tied = model.head.weight is model.embedding.weight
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
    return model


def extend_context(model: LanguageModel, seq_len: int) -> LanguageModel:
    if model.max_positions is not None and seq_len > model.max_positions:
        console.warn(f"seq_len={seq_len} extends the model's context of {model.max_positions}.")
        model.max_positions = model.config["max_positions"] = seq_len
    return model


def set_dropout(model: LanguageModel, dropout: float) -> LanguageModel:
    for block in model.blocks:
        if isinstance(block, Block):
            block.dropout = dropout
    return model


def chosen_layers(wanted: int | Sequence[int], available: int) -> list[int]:
    """A list stays as it is. A count is spread evenly from the first layer to the last."""
    if isinstance(wanted, int):
        if not 1 <= wanted <= available:
            raise UserError(
                f"task.target_layers={wanted}: choose 1 to {available}, as many as the target has."
            )
        return [round(index * (available - 1) / max(wanted - 1, 1)) for index in range(wanted)]
    if not wanted or len(set(wanted)) < len(wanted) or not all(0 <= layer < available for layer in wanted):
        raise UserError(
            f"task.target_layers={list(wanted)}: name layers from 0 to {available - 1}, each once."
        )
    return list(wanted)


def keep_layers(model: LanguageModel, layers: list[int], dropout: float) -> LanguageModel:
    """A copy that has only these blocks, in this order."""
    if "num_layers" not in model.config:
        raise UserError(
            f"task.target_layers needs a num_layers argument, which {type(model).__name__} lacks."
        )
    config: dict[str, Any] = model.config | {"num_layers": len(layers)}
    if "dropout" in config:
        config["dropout"] = dropout
    if config.get("windows"):
        config["windows"] = [config["windows"][layer] for layer in layers]
    weights = {name: value for name, value in model.state_dict().items() if not name.startswith("blocks.")}
    for place, layer in enumerate(layers):
        weights |= model.blocks[layer].state_dict(prefix=f"blocks.{place}.")
    copy = build_empty(type(model), config)
    copy.load_state_dict(weights)
    return copy
