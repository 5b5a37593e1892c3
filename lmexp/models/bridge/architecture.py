"""The files of a model that is run through transformers. They are in transformers' own format."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings, revert_weight_conversion

from lmexp.checks import UserError
from lmexp.models.architecture import Architecture, SpecialLayers
from lmexp.models.base import LanguageModel
from lmexp.models.bridge.config import (
    build_config,
    causal_config,
    has_per_layer_row_for_each_token,
    with_vocab_size,
)
from lmexp.models.quantized import quantized_layers

# PEFT refuses an adapter on `out_proj` for these model types, since Mamba's fused kernel would bypass it.
PEFT_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


class TransformersArchitecture(Architecture):
    """Each model has one of its own, which knows what transformers calls its parts."""

    runs_in_transformers = True

    def __init__(self, paths: dict[str, str] | None = None) -> None:
        self.paths = paths or {}

    def model_types(self, model_type: str) -> Sequence[str]:
        return []

    def read_config(self, model_class: type[nn.Module], stored: dict[str, Any]) -> dict[str, Any]:
        stored = causal_config(stored)
        text = build_config(stored).get_text_config()
        context = getattr(text, "max_position_embeddings", None)
        return {"stored": stored, "vocab_size": text.vocab_size, "max_positions": context}

    def write_config(self, model_type: str, arguments: dict[str, Any]) -> dict[str, Any]:
        return with_vocab_size(arguments["stored"], arguments["vocab_size"])

    def load_float(self, model_class: Any, arguments: dict[str, Any], folder: Path) -> LanguageModel:
        """By transformers' loader, which renames, splits and fuses what a published file holds."""
        transformers.logging.disable_progress_bar()
        try:
            whole, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder, config=build_config(arguments["stored"]), dtype=torch.float32, use_safetensors=True,
                trust_remote_code=False, output_loading_info=True,
            )  # fmt: skip
        except (RuntimeError, ValueError, OSError) as error:
            raise UserError(
                f"transformers cannot load {folder} ({' '.join(str(error).split())[:300]})."
            ) from None
        if report["missing_keys"]:
            raise UserError(
                f"{folder} lacks {min(report['missing_keys'])}. Its weights and config.json must describe one model."
            )
        for param in whole.parameters():
            param.data = param.data.clone()  # or it might stay mapped to a file that training replaces
        return model_class.around(whole, arguments)

    def stored_name(self, name: str) -> str:
        part, dot, rest = name.partition(".")
        return self.paths.get(part, part) + dot + rest

    def stored_weights(self, model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if quantized_layers(model):  # under the names of the running model, which config.json's targets use
            return super().stored_weights(model, weights)
        turned = {
            name: each.T if name in model.transposed_weights else each for name, each in weights.items()
        }
        return revert_weight_conversion(model.whole, super().stored_weights(model, turned))

    def current_names(self, model: Any, names: Iterable[str]) -> dict[str, str | None]:
        """By the renamings with which transformers loads older files and multimodal ones."""
        whole = model.whole
        conversions = get_model_conversion_mapping(whole)
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        modules = dict(whole.named_modules())
        text_modules = {*whole.get_decoder().modules(), model.embedding, model.head}
        never_loaded = whole._keys_to_ignore_on_load_unexpected or ()

        current: dict[str, str | None] = {}
        for name in names:
            renamed = name
            if name not in modules:
                renamed = apply_renamings(f"{name}.weight", renamings).removesuffix(".weight")
            if renamed in modules:
                is_unused = modules[renamed] not in text_modules
            else:
                is_unused = any(re.search(pattern, f"{renamed}.weight") for pattern in never_loaded)
            current[name] = None if is_unused else renamed
        return current

    def special_layers(self, model: Any) -> SpecialLayers:
        uses = model.watch_linear_layers()
        not_linear = frozenset(name for name, use in uses.items() if not use.is_linear)
        read_directly = frozenset(name for name, use in uses.items() if use.is_weight_read)
        # PEFT adds its update when a layer is called, so it ignores a layer whose weight is only read.
        not_in_peft = {name for name in read_directly if not uses[name].is_called}
        if model.model_type in PEFT_MAMBA_TYPES:
            not_in_peft |= {name for name in uses if name.endswith(".out_proj")}
        return SpecialLayers(not_linear, read_directly, frozenset(not_in_peft))

    def grow_token_tables(self, model: Any) -> None:
        """Gemma's per-layer embeddings start a new token at their mean, as they do in transformers and PEFT."""
        text = model.whole.config.get_text_config()
        if model.vocab_size == text.vocab_size:
            return
        if has_per_layer_row_for_each_token(text):
            table = model.whole.get_per_layer_input_embeddings()
            weight = table.weight.detach()
            added = weight.mean(0).expand(model.vocab_size - len(weight), -1)
            table.weight = nn.Parameter(torch.cat([weight, added]), table.weight.requires_grad)
            table.num_embeddings = model.vocab_size
        if not model.can_read(model.vocab_size - 1):
            raise UserError(
                f"{model.model_type} cannot take new tokens, since it has a second table of token ids. "
                "Use a chat template whose tokens the model has, such as that of its instruction-tuned version."
            )
