"""Experiments on small language models."""

import os
from importlib import import_module
from typing import Any

__version__ = "0.3.0"

# An idle OpenMP thread spins for milliseconds before it sleeps, and on a busy machine takes the core from the
# thread that it waits for. The runtimes read these when torch is imported: GNU's, and Intel's and LLVM's.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    os.environ.setdefault("KMP_BLOCKTIME", "1")

# Imported on first use, so that a mistyped command fails before torch is loaded.
_HOMES = {
    "AdamW": "lmexp.optim.adamw",
    "Attention": "lmexp.models.llama.attention",
    "Batch": "lmexp.data.batch",
    "BatchSource": "lmexp.data.batch_source",
    "Contest": "lmexp.experiments.contest",
    "Ladder": "lmexp.experiments.ladder",
    "InferenceEngine": "lmexp.inference.engine",
    "Int4Linear": "lmexp.models.quantized",
    "LanguageModel": "lmexp.models.base",
    "Llama": "lmexp.models.llama",
    "LuminaV": "lmexp.optim.luminav",
    "Metric": "lmexp.tracking.metric",
    "Muon": "lmexp.optim.muon",
    "NanoChat": "lmexp.models.llama",
    "Objective": "lmexp.training.objectives.base",
    "Pretrained": "lmexp.models.sources",
    "Search": "lmexp.experiments.search",
    "UserError": "lmexp.checks",
    "XoneLM": "lmexp.models.xonelm",
    "add_loss": "lmexp.models.auxiliary",
    "add_metric": "lmexp.models.auxiliary",
    "estimate_model_size": "lmexp.quant.size",
    "evaluate": "lmexp.cli.api",
    "load_draft": "lmexp.inference.drafts",
    "load_model": "lmexp.models.formats.folder",
    "load_tokenizer": "lmexp.models.formats.folder",
    "quantize": "lmexp.cli.api",
    "quantize_model": "lmexp.quant.api",
    "save_model": "lmexp.models.formats.folder",
    "train": "lmexp.cli.api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lmexp' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
