"""How the Llama family is stored, and where quantization can fold scales in its blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lmexp.checks import UserError
from lmexp.models.architecture import OWN_TYPE_KEY, Architecture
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
        if type(block.attention) is not Attention:
            return block_folds(block, (), None)
        attention, values = block.attention, block.attention.v_proj
        heads = torch.arange(values.out_features, device=values.weight.device).view(-1, attention.head_dim)
        queries_per_head = attention.o_proj.in_features // values.out_features
        rows = heads.repeat_interleave(queries_per_head, dim=0).flatten()
        readers = attention.q_proj, attention.k_proj, values
        return block_folds(block, readers, Fold(values, (attention.o_proj,), rows))


class StandardLlama(LlamaLayers):
    """For Llama itself. It is saved as the first of `families` that holds all of it, or else as `own_type`."""

    is_standard = True
    blocks_are_independent = True
    own_type = "lmexp_llama"
    families: Sequence[str] = (*transformers_format.NATIVE_FAMILIES, "arcee")

    def for_subclass(self) -> Architecture:
        return LlamaLayers()

    def model_types(self, model_type: str) -> Sequence[str]:
        return [self.own_type, *transformers_format.NATIVE_FAMILIES]

    def fits_transformers(self, arguments: dict[str, Any]) -> bool:
        return transformers_format.fitting_config(arguments, self.families) is not None

    def write_config(self, model_type: str, arguments: dict[str, Any]) -> dict[str, Any]:
        config = transformers_format.fitting_config(arguments, self.families)
        if config is None:
            return super().write_config(self.own_type, arguments)
        if config["model_type"] not in transformers_format.NATIVE_FAMILIES:
            config[OWN_TYPE_KEY] = self.own_type
        return config

    def read_config(self, model_class: type[nn.Module], stored: dict[str, Any]) -> dict[str, Any]:
        if stored["model_type"] == self.own_type:
            return super().read_config(model_class, stored)
        if stored["model_type"] not in self.families:
            raise UserError(f"{OWN_TYPE_KEY} does not go with model_type={stored['model_type']}. Remove it.")
        return transformers_format.from_transformers(stored)


class StandardNanoChat(StandardLlama):
    own_type = "lmexp_nanochat"
    families = ("nanochat",)

    def model_types(self, model_type: str) -> Sequence[str]:
        return [self.own_type]

    def stored_name(self, name: str) -> str:
        return (
            super()
            .stored_name(name)
            .replace(".mlp.up_proj", ".mlp.fc1")
            .replace(".mlp.down_proj", ".mlp.fc2")
        )
