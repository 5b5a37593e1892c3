"""Reads and writes an adapter in PEFT's format."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from torch import Tensor

from lmexp.checks import UserError
from lmexp.models.adapters.layers import (
    LoraLinear,
    TrainedRows,
    is_tied,
    linear_layers,
    lora_layers,
    train_rows,
)
from lmexp.models.base import LanguageModel
from lmexp.models.formats.weights import read_tensors, write_tensors
from lmexp.runtime.files import read_json, write_json
from lmexp.tracking import console
from lmexp.tracking.runs import ADAPTER_CONFIG, ADAPTER_WEIGHTS

PREFIX = "base_model.model."
ROWS = "token_adapter.trainable_tokens_delta"  # despite its name, it replaces the rows
# Each of these computes something else than LoRA, or changes the base's own weights.
UNSUPPORTED = (
    "use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "layer_replication", "target_parameters",
    "alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config", "megatron_config",
)  # fmt: skip
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
MLX_KEYS = ("fine_tune_type", "lora_parameters", "lora_layers")
AFTER_LAYER = re.compile(r"\.(lora_|token_adapter\.|base_layer\.).*")  # in the name of a weight
FIX = "Merge it with PEFT's merge_and_unload(), and save the whole model."


def read_peft_config(folder: Path) -> dict[str, Any]:
    """Refuses the adapter of another tool that uses the same file name."""
    config = read_json(folder / ADAPTER_CONFIG)
    if "peft_type" in config:
        return config
    if any(key in config for key in MLX_KEYS):
        raise UserError(
            f"{folder} holds an adapter in mlx-lm's format, and lmexp reads PEFT's. Merge it with mlx_lm.fuse, "
            "adding --dequantize if its base is quantized, and give the folder that it writes."
        )
    raise UserError(
        f"{folder / ADAPTER_CONFIG} has no peft_type, so it is not in PEFT's format, which lmexp reads. "
        "Merge the adapter with the tool that made it, and save the whole model."
    )


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Refuses, by name, what lmexp's layers do not compute."""
    config = read_peft_config(folder)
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
    weights, names_in_file = _read_weights(model, file)
    model.requires_grad_(False)
    try:
        for name, layer in linear_layers(model).items():
            stored = model.architecture.stored_name(name)
            if f"{stored}.lora_A.weight" in weights:
                alpha = _alpha(config, [stored, names_in_file[stored]])
                adapted = _lora_layer(layer, stored, weights, alpha, config.get("use_rslora", False))
                model.set_submodule(name, adapted)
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


def _read_weights(model: LanguageModel, file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The weights under the names that their layers have today, and what the file calls each of those layers."""
    stored = {name.removeprefix(PREFIX): weight.float() for name, weight in read_tensors(file).items()}
    layer_of = {name: AFTER_LAYER.sub("", name) for name in stored}
    current = model.architecture.current_names(model, set(layer_of.values()))
    weights = {}
    for name, layer in layer_of.items():
        if current_name := current[layer]:
            weights[current_name + name.removeprefix(layer)] = stored[name]
    if unused := [layer for layer, current_name in current.items() if current_name is None]:
        console.warn(
            f"{file} also adapts layers that no text passes through, such as {min(unused)}. lmexp drops them."
        )
    return weights, {current_name: layer for layer, current_name in current.items() if current_name}


def _alpha(config: dict[str, Any], spellings: list[str]) -> float:
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in spellings):
            return alpha
    return config["lora_alpha"]


def _lora_layer(
    base: Any, name: str, weights: dict[str, Tensor], alpha: float, use_rslora: bool
) -> LoraLinear:
    a, b = weights.pop(f"{name}.lora_A.weight"), weights.pop(f"{name}.lora_B.weight")
    rank = len(a)
    if (a.shape, b.shape) != ((rank, base.in_features), (base.out_features, rank)) or not rank:
        raise ValueError(f"{name} has {tuple(a.shape)} and {tuple(b.shape)}")
    scale = alpha / (math.sqrt(rank) if use_rslora else rank)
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
