"""Reads and writes an adapter in PEFT's format."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lmexp.checks import UserError
from lmexp.models.adapters.layers import LoraLinear, TrainedRows, is_tied, lora_layers, train_rows
from lmexp.models.base import LanguageModel
from lmexp.models.formats.weights import read_tensors, write_tensors
from lmexp.models.quantized import QuantizedLinear
from lmexp.runtime.files import read_json, write_json
from lmexp.tracking.runs import ADAPTER_CONFIG, ADAPTER_WEIGHTS

PREFIX = "base_model.model."
ROWS = "token_adapter.trainable_tokens_delta"  # despite its name, it replaces the rows
# Each of these computes something else than LoRA, or changes the base's own weights.
UNSUPPORTED = (
    "use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "layer_replication", "target_parameters",
    "alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config", "megatron_config",
)  # fmt: skip
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
FIX = "Merge it with PEFT's merge_and_unload(), and save the whole model."


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Refuses, by name, what lmexp's layers do not compute."""
    config = read_json(folder / ADAPTER_CONFIG)
    faults = [key for key in UNSUPPORTED if config.get(key)]
    if config.get("peft_type") != "LORA":
        faults.append("peft_type")
    if config.get("bias", "none") != "none":
        faults.append("bias")
    if config.get("init_lora_weights", True) not in PLAIN_STARTS:
        faults.append("init_lora_weights")
    if faults:
        raise UserError(
            f"{folder / ADAPTER_CONFIG}: {faults[0]}={config.get(faults[0])} is not supported. {FIX}"
        )
    return config


def write_adapter(model: LanguageModel, folder: Path) -> None:
    assert model.adapter_base
    stored_name = model.architecture.stored_name
    layers = {stored_name(name): layer for name, layer in lora_layers(model).items()}
    weights: dict[str, Tensor] = {}
    for name, layer in layers.items():
        weights |= {f"{name}.lora_A.weight": layer.lora_A, f"{name}.lora_B.weight": layer.lora_B}
    token_ids = {}
    table_names = ["embedding"] if is_tied(model) else ["embedding", "head"]
    for name in table_names:
        if isinstance(table := model.get_submodule(name), TrainedRows):
            weights[f"{stored_name(name)}.{ROWS}"] = table.rows
            token_ids[stored_name(name).rpartition(".")[2]] = table.token_ids

    ranks = {name: len(layer.lora_A) for name, layer in layers.items()}
    alphas = {name: _whole(layer.scale * ranks[name]) for name, layer in layers.items()}
    rank, alpha = (Counter(each.values()).most_common(1)[0][0] for each in (ranks, alphas))
    base, revision = model.adapter_base.name, ""
    if model.adapter_base.is_on_hub:
        base, _, revision = base.partition("@")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision or None,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: each for name, each in ranks.items() if each != rank},
        "alpha_pattern": {name: each for name, each in alphas.items() if each != alpha},
        "lora_dropout": next(iter(layers.values())).dropout,
        "target_modules": _target_modules(model, list(layers)),
        "trainable_token_indices": token_ids or None,
        "fan_in_fan_out": any(
            getattr(layer.base, "is_stored_transposed", False) for layer in layers.values()
        ),
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, config)
    write_tensors({PREFIX + name: weight for name, weight in weights.items()}, folder / ADAPTER_WEIGHTS)


def read_adapter(model: LanguageModel, folder: Path) -> None:
    """Freeze the base `model`, and attach the folder's layers to it. Every weight must find its place."""
    config, file = read_adapter_config(folder), folder / ADAPTER_WEIGHTS
    weights = {name.removeprefix(PREFIX): weight.float() for name, weight in read_tensors(file).items()}
    model.requires_grad_(False)
    try:
        for name, layer in list(model.blocks.named_modules(prefix="blocks")):
            stored = model.architecture.stored_name(name)
            if isinstance(layer, nn.Linear | QuantizedLinear) and f"{stored}.lora_A.weight" in weights:
                model.set_submodule(name, _lora_layer(layer, stored, weights, config))
        train_rows(model, _rows(model, weights, config.get("trainable_token_indices") or {}))
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise UserError(
            f"{folder} does not fit its base model, or is damaged ({error}). Check {ADAPTER_CONFIG}."
        ) from None
    if weights:
        name = next(iter(weights))
        raise UserError(f"{file} has {name}, which is no LoRA weight of a block's linear layer. {FIX}")
    if not lora_layers(model):
        raise UserError(f"{file} is empty. {FIX}")


def _lora_layer(base: Any, name: str, weights: dict[str, Tensor], config: dict[str, Any]) -> LoraLinear:
    a, b = weights.pop(f"{name}.lora_A.weight"), weights.pop(f"{name}.lora_B.weight")
    rank = len(a)
    if (a.shape, b.shape) != ((rank, base.in_features), (base.out_features, rank)) or not rank:
        raise ValueError(f"{name} has {tuple(a.shape)} and {tuple(b.shape)}")
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
    scale = next(alphas, config["lora_alpha"]) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return LoraLinear(base, a, b, scale)


def _rows(
    model: LanguageModel, weights: dict[str, Tensor], token_ids: Any
) -> dict[str, tuple[list[int], Tensor]]:
    rows = {}
    for name in "embedding", "head":
        stored = model.architecture.stored_name(name)
        if f"{stored}.{ROWS}" not in weights:
            continue
        if name == "head" and is_tied(model):
            raise ValueError("its head has rows of its own, but the model's is tied")
        ids = token_ids
        if isinstance(token_ids, dict):
            [ids] = [each for key, each in token_ids.items() if f".{stored}".endswith(f".{key}")]
        values = weights.pop(f"{stored}.{ROWS}")
        fits = values.shape == (len(set(ids)), model.embedding.embedding_dim)
        if not fits or not 0 <= min(ids) <= max(ids) < model.vocab_size + len(ids):
            raise ValueError(f"trainable_token_indices does not describe {stored}")
        rows[name] = ids, values
    return rows


def _target_modules(model: LanguageModel, adapted: list[str]) -> list[str]:
    """Short names such as q_proj, where they mean the same layers."""
    endings = {name.rpartition(".")[2] for name in adapted}
    stored = (model.architecture.stored_name(name) for name, _ in model.named_modules())
    is_same = {name for name in stored if name.rpartition(".")[2] in endings} == set(adapted)
    return sorted(endings) if is_same else adapted


def _whole(number: float) -> float:
    return round(number) if math.isclose(number, round(number)) else number
