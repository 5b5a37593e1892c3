"""Converts Llama's arguments and weight names to and from those of transformers."""

from collections.abc import Sequence
from typing import Any

from lmexp.checks import MAX_LAYERS, MAX_VOCAB_SIZE, MAX_WIDTH, UserError, check_limit
from lmexp.models.parts import per_layer
from lmexp.models.rotary import ORIGINAL, complete_scaling

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "arcee": "ArceeForCausalLM",
    "nanochat": "NanoChatForCausalLM",
}
# Anyone's checkpoint of these runs on lmexp's code. One of another family does so only if lmexp's code wrote it.
NATIVE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# The `mlp` that each `hidden_act` stands for. The native families have a gate, and the others have none.
GATED_MLPS = {"silu": "swiglu", "gelu_pytorch_tanh": "geglu"}
PLAIN_MLPS = {"relu2": "relu2", "gelu_pytorch_tanh": "gelu"}
# Keys that change what a model computes, each with the one value that lmexp has code for.
FIXED_VALUES = {
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "llama_4_scaling_beta": 0,
    "per_layer_config": {},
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
    "arcee": {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    "nanochat": {"max_position_embeddings": 2048, "final_logit_softcapping": 15.0},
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
    for name, supported in (FIXED_VALUES | {"architectures": [FAMILIES[family]]}).items():
        if (value := rope.get(name, config.get(name))) not in (None, supported):
            raise UserError(f"{name}={value} is not supported; lmexp has {supported} only.")
    mlps = _mlps(family)
    activation = config.get("hidden_act") or next(iter(mlps))
    if activation not in mlps:
        raise UserError(f"hidden_act={activation} is not supported; lmexp has {' and '.join(mlps)} only.")

    arguments = {
        ours: config[theirs] for ours, theirs in CONFIG_NAMES.items() if config.get(theirs) is not None
    }
    if family in ("mistral", "qwen2"):  # their classes do not read these
        arguments.pop("attention_bias", None)
    if family not in ("llama", "arcee"):
        arguments.pop("mlp_bias", None)
    if family == "nanochat":
        arguments |= {"qk_norm": True, "logit_softcap": config["final_logit_softcapping"]}
    else:
        arguments["family"] = family
    arguments |= {
        "tie_embeddings": bool(config["tie_word_embeddings"]),
        "mlp": mlps[activation],
        "rope_theta": rope.pop("rope_theta"),
        "windows": _windows(config),
    }
    kind = rope.get("rope_type") or rope.get("type", "default")
    if kind in ("llama3", "yarn") and config.get(ORIGINAL):
        rope[ORIGINAL] = config[ORIGINAL]  # in transformers it outranks the one among the rotary settings
    arguments["rope_scaling"] = complete_scaling(
        rope | {"rope_type": kind}, config["max_position_embeddings"]
    )
    return arguments


def _mlps(family: str) -> dict[str, str]:
    return GATED_MLPS if family in NATIVE_FAMILIES else PLAIN_MLPS


def _windows(config: dict[str, Any]) -> list[int | None]:
    layers = range(config["num_hidden_layers"])
    window = config.get("sliding_window")
    family, kinds = config["model_type"], config.get("layer_types")
    if kinds and (len(kinds) != len(layers) or set(kinds) - {"sliding_attention", "full_attention"}):
        raise UserError("layer_types should name sliding_attention or full_attention for each layer.")
    is_qwen = family in ("qwen2", "qwen3")
    if family != "mistral" and not (is_qwen and config.get("use_sliding_window")):
        return [None for _ in layers]
    if kinds:
        return [window if kind == "sliding_attention" else None for kind in kinds]
    if family == "mistral":
        return [window for _ in layers]
    return [window if layer >= config["max_window_layers"] else None for layer in layers]


def fitting_config(arguments: dict[str, Any], families: Sequence[str]) -> dict[str, Any] | None:
    """The config.json of the first family that gives the same model back. The model's own family comes first."""
    for family in sorted(families, key=lambda each: each != arguments.get("family")):
        config = _to_transformers(arguments, family)
        if _computed(from_transformers(config)) == _computed(arguments):
            return config
    return None


def _computed(arguments: dict[str, Any]) -> dict[str, Any]:
    """Every argument that decides what a trained model computes, in one spelling. Those that are off are left out."""
    settings = {name: value for name, value in arguments.items() if name not in ("family", "dropout")}
    family, layers = arguments.get("family"), arguments["num_layers"]
    if settings.get("qk_norm") is None:
        settings["qk_norm"] = family == "qwen3"
    settings["qkv_bias"] = bool(settings.get("attention_bias")) or family == "qwen2"
    settings["mlp"] = per_layer(settings.get("mlp") or "swiglu", layers)
    settings["windows"] = per_layer(settings.get("windows"), layers)
    return {name: value for name, value in settings.items() if value}


def _to_transformers(arguments: dict[str, Any], family: str) -> dict[str, Any]:
    """As much of the model as this family has keys for, spelled so that transformers 4 and 5 both read it."""
    computed = _computed(arguments)
    windows, mlps = computed["windows"], _mlps(family)
    activations = [name for name, mlp in mlps.items() if mlp == computed["mlp"][0]] or list(mlps)
    config: dict[str, Any] = {
        "model_type": family,
        "architectures": [FAMILIES[family]],
        "hidden_act": activations[0],
    }
    config |= {theirs: arguments[ours] for ours, theirs in CONFIG_NAMES.items() if ours in arguments}
    config |= {"rope_theta": arguments["rope_theta"], "rope_scaling": arguments["rope_scaling"]}
    window = next(filter(None, windows), None)
    if family in ("mistral", "qwen2", "qwen3"):
        config["sliding_window"] = window
    if family in ("qwen2", "qwen3"):
        config["use_sliding_window"] = window is not None
    if family in ("qwen2", "qwen3") or len(set(windows)) > 1:
        config["layer_types"] = ["sliding_attention" if each else "full_attention" for each in windows]
    if family == "nanochat":
        cap = arguments["logit_softcap"]
        # By default its token 1 is padding, whose embedding transformers would never train.
        config |= {"final_logit_softcapping": float(cap) if cap else None, "pad_token_id": None}
    return config
