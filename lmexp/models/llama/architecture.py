"""How the Llama family is stored, and where quantization can fold scales in its blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lmexp.models.architecture import Architecture
from lmexp.models.folds import Fold, block_folds
from lmexp.models.layers import Block
from lmexp.models.llama import transformers_format
from lmexp.models.llama.attention import Attention


class LlamaLayers(Architecture):
    """For a subclass of Llama, which has Llama's layers but may use them differently."""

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
    """For Llama itself, which is saved in the format of transformers."""

    is_standard = True
    blocks_are_independent = True

    def for_subclass(self) -> Architecture:
        return LlamaLayers()

    def model_types(self, model_type: str) -> Sequence[str]:
        return list(transformers_format.FAMILIES)

    def write_config(self, model_type: str, arguments: dict[str, Any]) -> dict[str, Any]:
        return transformers_format.to_transformers(arguments)

    def read_config(self, model_class: type[nn.Module], stored: dict[str, Any]) -> dict[str, Any]:
        return transformers_format.from_transformers(stored)
