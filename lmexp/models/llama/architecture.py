"""What lmexp's tools know of the Llama family."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lmexp.models.architecture import Architecture, FastStep
from lmexp.models.base import LanguageModel
from lmexp.models.folds import Fold, block_folds
from lmexp.models.layers import Block
from lmexp.models.llama import transformers_format
from lmexp.models.llama.attention import Attention


class LlamaLayers(Architecture):
    """Of a model that is built from Llama's layers, whatever it does with them."""

    def stored_name(self, name: str) -> str:
        return transformers_format.stored_name(name)

    def folds(self, block: nn.Module) -> list[Fold]:
        if not isinstance(block, Block) or not isinstance(block.attention, Attention):
            return super().folds(block)
        attention, values = block.attention, block.attention.v_proj
        heads = torch.arange(values.out_features, device=values.weight.device).view(-1, attention.head_dim)
        queries_per_head = attention.o_proj.in_features // values.out_features
        rows = heads.repeat_interleave(queries_per_head, dim=0).flatten()
        readers = attention.q_proj, attention.k_proj, values
        return block_folds(block, readers, Fold(values, (attention.o_proj,), rows))


class StandardLlama(LlamaLayers):
    """Of Llama itself, which is saved as transformers saves it."""

    is_standard = True
    blocks_are_independent = True

    def for_subclass(self) -> Architecture:
        return LlamaLayers()

    def model_types(self, model_class: type[LanguageModel]) -> Sequence[str]:
        return list(transformers_format.FAMILIES)

    def write_config(self, model: LanguageModel) -> dict[str, Any]:
        return transformers_format.to_transformers(model.config)

    def read_config(self, model_class: type[LanguageModel], stored: dict[str, Any]) -> dict[str, Any]:
        return transformers_format.from_transformers(stored)

    def fast_step(self, model: Any) -> FastStep | None:
        from lmexp.models.llama.fast_steps import fast_step  # which imports the model's own module

        return fast_step(model)
