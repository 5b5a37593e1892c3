"""Experiments on small language models."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that a mistyped command fails before torch is loaded.
_HOMES = {
    "AdamW": "lmexp.optim.adamw",
    "InferenceEngine": "lmexp.inference.engine",
    "Int4Linear": "lmexp.models.quantized",
    "LanguageModel": "lmexp.models.base",
    "Llama": "lmexp.models.llama",
    "LuminaV": "lmexp.optim.luminav",
    "Pretrained": "lmexp.models.pretrained",
    "XoneLM": "lmexp.models.xonelm",
    "estimate_model_size": "lmexp.quant.size",
    "load_draft": "lmexp.inference.drafts",
    "load_model": "lmexp.models.folder",
    "load_tokenizer": "lmexp.models.folder",
    "quantize_model": "lmexp.quant.quantizer",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lmexp' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
