"""Surgery on a model between its source and its training. Each transform takes a model and gives one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmexp.checks import UserError
from lmexp.data.tokenizer import Tokenizer
from lmexp.models.base import LanguageModel
from lmexp.models.formats.empty import build_empty
from lmexp.models.layers import Block
from lmexp.models.parts import PER_LAYER_KEYS, per_layer
from lmexp.runtime.seeds import derive_seed
from lmexp.tracking import console

Transform = Callable[[LanguageModel], LanguageModel]
NOISE = 0.1  # of the old rows' standard deviation
TWIN_COSINE = 0.999
FEWEST_TWINS = 2
EMPTY_ROW = 1e-3  # of the median row's length


@torch.no_grad()
def grow_embeddings(model: LanguageModel, old: Tokenizer, new: Tokenizer, seed: int) -> LanguageModel:
    """Give each new token a row. Spare rows are used first."""
    if len(new) <= len(old):
        return model
    size = max(len(new), model.vocab_size)
    tables = _tables(model)
    generator = torch.Generator().manual_seed(derive_seed(seed, "new tokens"))
    for table in tables:
        added = table.weight.new_zeros(size - len(table.weight), table.weight.shape[1])
        table.weight = nn.Parameter(torch.cat([table.weight, added]))
        _start_rows(table.weight, list(range(len(old), len(new))), old, new, generator)
    if model.head.bias is not None:
        model.head.bias = nn.Parameter(F.pad(model.head.bias, (0, size - len(model.head.bias))))
    if len(tables) == 1:
        model.head.weight = model.embedding.weight
    model.config["vocab_size"] = model.embedding.num_embeddings = model.head.out_features = size
    model.architecture.grow_token_tables(model)
    return model


@torch.no_grad()
def revive_markers(model: LanguageModel, old: Tokenizer, new: Tokenizer, seed: int) -> LanguageModel:
    """Start afresh those of the template's tokens that the model has a row for, but never trained.

    Such rows were all pushed the same way, or never moved from zero, so the model cannot tell them apart.
    """
    ids = (new.template.id_of(marker) for marker in new.template.markers)
    known = [index for index in ids if index < len(old) and index not in (old.start_id, old.end_id)]
    generator = torch.Generator().manual_seed(derive_seed(seed, "untrained tokens"))
    revived = set()
    # Each table by itself: a token that was read but never predicted has a trained input.
    for table in _tables(model):
        untrained = [index for index in known if _is_untrained(table.weight, index)]
        _start_rows(table.weight, untrained, old, new, generator)
        revived.update(untrained)
    if revived:
        names = ", ".join(str(new.backend.id_to_token(index)) for index in sorted(revived))
        console.note(f"The model was never trained on {names}. Each starts as a new token does.")
    return model


def _tables(model: LanguageModel) -> list[nn.Embedding | nn.Linear]:
    return [model.embedding] if model.head.weight is model.embedding.weight else [model.embedding, model.head]


def _is_untrained(weight: Tensor, index: int) -> bool:
    lengths = weight.norm(dim=1)
    cosines = weight @ weight[index] / (lengths * lengths[index])
    twins = int((cosines > TWIN_COSINE).sum()) - 1
    return bool(lengths[index] < EMPTY_ROW * lengths.median()) or twins >= FEWEST_TWINS


def _start_rows(
    weight: Tensor, ids: list[int], old: Tokenizer, new: Tokenizer, generator: torch.Generator
) -> None:
    """At the old rows' mean, with noise. The end of a turn starts as the end of a text."""
    if not ids:
        return
    known = weight[: len(old)]
    noise = torch.randn(len(ids), known.shape[1], generator=generator)
    weight[ids] = known.mean(0) + NOISE * known.std(0) * noise
    if new.template.end_of_turn_id in ids:
        weight[new.template.end_of_turn_id] = known[old.end_id]


def change_context(model: LanguageModel, settings: Mapping[str, Any]) -> LanguageModel:
    """`settings` has any of `max_positions`, `rope_scaling` and `windows`."""
    model.set_context(settings.get("max_positions"), settings.get("rope_scaling"), settings.get("windows"))
    # What the settings came to, so that applying them to the base again gives this model.
    changed = {key: model.config[key] for key in (*settings, "max_positions") if key in model.config}
    if "rope_scaling" in changed:
        changed["rope_scaling"] = changed["rope_scaling"] or {"rope_type": "default"}
    model.context_settings = (model.context_settings or {}) | changed
    return model


def extend_context(model: LanguageModel, seq_len: int) -> LanguageModel:
    if model.max_positions is not None and seq_len > model.max_positions:
        if not model.can_extend_context:
            raise UserError(
                f"seq_len={seq_len} is beyond the model's context of {model.max_positions}. Lower it."
            )
        console.warn(f"seq_len={seq_len} extends the model's context of {model.max_positions}.")
        model.max_positions = model.config["max_positions"] = seq_len
    return model


def set_dropout(model: LanguageModel, dropout: float) -> LanguageModel:
    blocks = [block for block in model.blocks if isinstance(block, Block)]
    if dropout and not blocks:
        console.warn(f"dropout is not used, since {model.model_type} has blocks of its own.")
    for block in blocks:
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
    config: dict[str, Any] = model.config | {"num_layers": len(layers)}
    if "dropout" in config:
        config["dropout"] = dropout
    for key in PER_LAYER_KEYS:
        if isinstance(config.get(key), list):
            values = per_layer(config[key], len(model.blocks))
            config[key] = [values[layer] for layer in layers]
    weights = {name: value for name, value in model.state_dict().items() if not name.startswith("blocks.")}
    for place, layer in enumerate(layers):
        weights |= model.blocks[layer].state_dict(prefix=f"blocks.{place}.")
    copy = build_empty(type(model), config)
    copy.load_state_dict(weights)
    return copy
