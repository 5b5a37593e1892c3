"""The files of a model that is run through transformers. They are in transformers' own format."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from lmexp.checks import MAX_LAYERS, MAX_VOCAB_SIZE, MAX_WIDTH, UserError, check_limit
from lmexp.models.architecture import Architecture
from lmexp.models.base import LanguageModel
from lmexp.models.quantized import quantized_layers

# These choose code to run, which may come from the Hub, or describe the file and not the model.
DROPPED_KEYS = (
    "auto_map", "attn_implementation", "experts_implementation", "quantization_config", "lmexp_compute_dtype",
    "dtype", "torch_dtype", "transformers_weights",
)  # fmt: skip
LIMITS = {
    "num_hidden_layers": MAX_LAYERS,
    "n_layer": MAX_LAYERS,
    "vocab_size": MAX_VOCAB_SIZE,
    "hidden_size": MAX_WIDTH,
}


def build_config(stored: dict[str, Any]) -> Any:
    try:
        return transformers.CONFIG_MAPPING[stored["model_type"]].from_dict(copy.deepcopy(stored))
    except Exception as error:  # transformers raises many kinds
        raise UserError(f"transformers refuses it ({' '.join(str(error).split())[:300]}).") from None


class TransformersArchitecture(Architecture):
    """Each model has one of its own, which knows what transformers calls its parts."""

    runs_in_transformers = True

    def __init__(self, paths: dict[str, str] | None = None) -> None:
        self.paths = paths or {}

    def model_types(self, model_type: str) -> Sequence[str]:
        return []

    def read_config(self, model_class: type[nn.Module], stored: dict[str, Any]) -> dict[str, Any]:
        stored = _without_dropped_keys(stored)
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


def with_vocab_size(stored: dict[str, Any], size: int) -> dict[str, Any]:
    if isinstance(stored.get("text_config"), dict):
        return stored | {"text_config": stored["text_config"] | {"vocab_size": size}}
    return stored | {"vocab_size": size}


def _without_dropped_keys(config: dict[str, Any]) -> dict[str, Any]:
    for key, limit in LIMITS.items():
        if isinstance(config.get(key), int):
            check_limit(key, config[key], limit)
    return {
        key: _without_dropped_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in DROPPED_KEYS and not key.startswith("_")
    }
