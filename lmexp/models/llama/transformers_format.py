"""Converts Llama's arguments and weight names to and from those of transformers."""

from typing import Any

from lmexp.checks import MAX_LAYERS, MAX_VOCAB_SIZE, MAX_WIDTH, UserError, check_limit

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_dim": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "attention_bias": "attention_bias",
    "mlp_bias": "mlp_bias",
}
# The values that transformers assumes for keys missing from config.json. lmexp's own defaults differ.
DEFAULTS = {"tie_word_embeddings": False, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
DEFAULTS_BY_FAMILY: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": QWEN_DEFAULTS,
    "qwen3": QWEN_DEFAULTS | {"head_dim": 128},
}
REQUIRED = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
LIMITS = {"vocab_size": MAX_VOCAB_SIZE, "num_hidden_layers": MAX_LAYERS}
MODULE_NAMES = {
    "embedding": "model.embed_tokens",
    "blocks": "model.layers",
    "norm": "model.norm",
    "head": "lm_head",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
}


def stored_name(name: str) -> str:
    """What transformers calls a module or weight of ours."""
    return ".".join(MODULE_NAMES.get(part, part) for part in name.split("."))


def from_transformers(stored: dict[str, Any]) -> dict[str, Any]:
    """Llama's arguments, from config.json."""
    family = stored["model_type"]
    config: dict[str, Any] = DEFAULTS | DEFAULTS_BY_FAMILY[family] | stored
    if missing := [name for name in REQUIRED if not isinstance(config.get(name), int)]:
        raise UserError(f"{missing[0]} is missing or not a whole number.")
    for name in REQUIRED:
        check_limit(name, config[name], LIMITS.get(name, MAX_WIDTH))
    rope = {
        "rope_theta": config["rope_theta"],
        **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }
    if by_layer := [name for name, value in rope.items() if isinstance(value, dict)]:
        raise UserError(f"rope_parameters for each kind of layer, such as {by_layer[0]}, are not supported.")
    supported_values = {
        "hidden_act": "silu",
        "rope_interleaved": False,
        "partial_rotary_factor": 1,
        "llama_4_scaling_beta": 0,
        "architectures": [FAMILIES[family]],
    }
    for name, supported in supported_values.items():
        if (value := rope.get(name, config.get(name))) not in (None, supported):
            raise UserError(f"{name}={value} is not supported; lmexp has {supported} only.")

    arguments = {
        ours: config[theirs] for ours, theirs in CONFIG_NAMES.items() if config.get(theirs) is not None
    }
    if family in ("mistral", "qwen2"):  # their classes do not read these
        arguments.pop("attention_bias", None)
    if family != "llama":
        arguments.pop("mlp_bias", None)
    kind = rope.pop("rope_type", None) or rope.get("type", "default")
    rope.pop("type", None)
    arguments |= {"family": family, "rope_theta": rope.pop("rope_theta"), "windows": _windows(config)}
    if kind != "default":
        context = config["max_position_embeddings"]
        scaling: dict[str, Any] = {"rope_type": kind}
        if kind != "linear":
            scaling["original_max_position_embeddings"] = context
        scaling |= rope
        if kind == "yarn" and scaling.get("factor") is None:
            scaling["factor"] = context / scaling["original_max_position_embeddings"]
        arguments["rope_scaling"] = scaling
    return arguments


def _windows(config: dict[str, Any]) -> list[int | None]:
    layers = range(config["num_hidden_layers"])
    window = config.get("sliding_window")
    family, kinds = config["model_type"], config.get("layer_types")
    if kinds and (len(kinds) != len(layers) or set(kinds) - {"sliding_attention", "full_attention"}):
        raise UserError("layer_types should name sliding_attention or full_attention for each layer.")
    if family == "llama" or (family != "mistral" and not config.get("use_sliding_window")):
        return [None for _ in layers]
    if kinds:
        return [window if kind == "sliding_attention" else None for kind in kinds]
    if family == "mistral":
        return [window for _ in layers]
    return [window if layer >= config["max_window_layers"] else None for layer in layers]


def to_transformers(arguments: dict[str, Any]) -> dict[str, Any]:
    """config.json, spelled so that transformers 4 and 5 both read it."""
    family, windows = arguments["family"], arguments["windows"] or [None] * arguments["num_layers"]
    config = {"model_type": family, "architectures": [FAMILIES[family]], "hidden_act": "silu"}
    config |= {theirs: arguments[ours] for ours, theirs in CONFIG_NAMES.items()}
    config |= {"rope_theta": arguments["rope_theta"], "rope_scaling": arguments["rope_scaling"]}
    window = next(filter(None, windows), None)
    if family != "llama":
        config["sliding_window"] = window
    if family in ("qwen2", "qwen3"):
        config["use_sliding_window"] = window is not None
    if family in ("qwen2", "qwen3") or len(set(windows)) > 1:
        config["layer_types"] = ["sliding_attention" if each else "full_attention" for each in windows]
    return config
