"""`adapter=lora`: freeze a model, and give it the layers that train instead."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lmexp.checks import Count, Positive, Rate, UserError
from lmexp.data.tokenizer import Tokenizer
from lmexp.kernels.matmul import Linear
from lmexp.models.adapters.layers import (
    LoraLinear,
    float_weight,
    is_tied,
    linear_layers,
    lora_layers,
    train_rows,
)
from lmexp.models.base import AdapterBase, LanguageModel, layers_named
from lmexp.models.transforms import Transform
from lmexp.runtime.seeds import derive_seed
from lmexp.tracking import console


@dataclass(frozen=True)
class Lora:
    """The keys of conf/adapter/lora.yaml."""

    rank: Count = 16
    alpha: Positive = 32
    targets: list[str] | str | None = None
    dropout: Rate = 0.0

    def attach(self, model: LanguageModel, base: AdapterBase, seed: int) -> LanguageModel:
        """A model that has an adapter already goes on with that one."""
        if model.adapter_base:
            return self._continue(model)
        model.requires_grad_(False)
        generator = torch.Generator().manual_seed(derive_seed(seed, "adapter"))
        for name, layer in self._targets(model).items():
            bound = 1 / math.sqrt(layer.in_features)
            a = torch.empty(self.rank, layer.in_features).uniform_(-bound, bound, generator=generator)
            b = torch.zeros(layer.out_features, self.rank)
            model.set_submodule(name, LoraLinear(layer, a, b, self.alpha / self.rank, self.dropout))
        model.adapter_base = base
        return model

    def _targets(self, model: LanguageModel) -> dict[str, Any]:
        special = model.architecture.special_layers(model)
        layers = {
            name: layer for name, layer in linear_layers(model).items() if name not in special.not_linear
        }
        if not layers or self.targets == []:
            raise UserError(
                "adapter=lora has no linear layer to adapt. Set adapter.targets=null, or drop adapter=."
            )
        if self.targets in (None, "all-linear"):
            chosen = layers.keys() - special.not_in_peft
        else:
            chosen = layers_named(model, list(layers), self.targets, "adapter.targets")
        if not_in_peft := chosen & special.not_in_peft:
            console.warn(
                f"adapter.targets includes {min(not_in_peft)}, where PEFT refuses or ignores an adapter. "
                "To use the result outside lmexp, merge it with quantize.py quant=bf16."
            )
        return {name: layer for name, layer in layers.items() if name in chosen}

    def _continue(self, model: LanguageModel) -> LanguageModel:
        layers = lora_layers(model)
        shapes = {(len(layer.lora_A), layer.scale) for layer in layers.values()}
        if shapes != {(self.rank, self.alpha / self.rank)} or layers.keys() != self._targets(model).keys():
            console.warn(
                "The model's adapter is trained further, with its own rank, alpha and targets, which differ from "
                "the settings. To start a new one, first merge it with quantize.py quant=bf16."
            )
        for layer in layers.values():
            layer.dropout = self.dropout
        return model


@torch.no_grad()
def train_token_rows(
    model: LanguageModel, start_rows: Transform, old: Tokenizer, new: Tokenizer
) -> LanguageModel:
    """The rows that `start_rows` adds or changes train with the adapter, and so do those of a new template's markers.

    Frozen, they would stay as they start, and the model could never learn to end its turn.
    """
    started = start_rows(_with_copied_tables(model))
    markers = new.template.markers if new.chat_template and new.chat_template != old.chat_template else ()
    ids = {new.template.id_of(marker) for marker in markers} - {old.start_id, old.end_id}
    ids |= set(range(len(old), len(new)))
    tables = ["embedding"] if is_tied(model) else ["embedding", "head"]
    for name in tables:
        layer = model.get_submodule(name)
        after = started.get_submodule(name).weight
        before = float_weight(layer)
        ids |= set((before != after[: len(before)]).any(1).nonzero()[:, 0].tolist())  # type: ignore[index]
        ids |= set(getattr(layer, "token_ids", ()))
    if chosen := sorted(ids):
        rows = {name: (chosen, started.get_parameter(f"{name}.weight")[chosen]) for name in tables}
        train_rows(model, rows)
    return model


def _with_copied_tables(model: LanguageModel) -> LanguageModel:
    """A stand-in with float copies of the embedding and the head, and nothing else."""
    tables = LanguageModel()
    tables.config = copy.copy(model.config)
    tables.embedding = nn.Embedding.from_pretrained(float_weight(model.embedding).clone())
    head = tables.embedding.weight if is_tied(model) else nn.Parameter(float_weight(model.head).clone())
    tables.head = Linear.from_weights(head)
    return tables
