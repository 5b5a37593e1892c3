"""The config.json of a model that is run through transformers."""

import json
from typing import Any

import transformers

from lmexp.checks import MAX_LAYERS, MAX_VOCAB_SIZE, MAX_WIDTH, UserError, check_limit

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
FLOAT_TAG = "__float__"  # strict JSON has no infinity, so transformers writes {"__float__": "Infinity"}


def causal_config(stored: dict[str, Any]) -> dict[str, Any]:
    """The config of the model that AutoModelForCausalLM builds from this one, as strict JSON.

    For some multimodal checkpoints, such as Qwen3.5's, that is the text model alone.
    """
    stored = _without_dropped_keys(stored)
    config = build_config(stored)
    causal_classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    model_class = causal_classes[type(config)]
    is_text_alone = model_class.config_class is config.sub_configs.get("text_config")
    if (
        is_text_alone and model_class.config_class in causal_classes
    ):  # Mllama's loads only by its whole config
        text = json.loads(config.get_text_config().to_json_string())
        stored = _without_dropped_keys(text) | {"architectures": [model_class.__name__]}
    return json.loads(json.dumps(stored), parse_constant=lambda spelling: {FLOAT_TAG: spelling})


def build_config(stored: dict[str, Any]) -> Any:
    try:
        values = json.loads(json.dumps(stored), object_hook=_untagged)
        config = transformers.CONFIG_MAPPING[stored["model_type"]].from_dict(values)
    except Exception as error:  # transformers raises many kinds
        raise UserError(f"transformers refuses it ({' '.join(str(error).split())[:300]}).") from None
    # RWKV would divide some of its weights in place when it runs, and they would then be saved that way.
    if hasattr(config, "rescale_every"):
        config.rescale_every = 0
    return config


def with_vocab_size(stored: dict[str, Any], size: int) -> dict[str, Any]:
    sizes = {"vocab_size": size}
    if has_per_layer_row_for_each_token(build_config(stored).get_text_config()):
        sizes["vocab_size_per_layer_input"] = size
    if isinstance(stored.get("text_config"), dict):
        return stored | {"text_config": stored["text_config"] | sizes}
    return stored | sizes


def has_per_layer_row_for_each_token(text_config: Any) -> bool:
    """Whether the model has Gemma's per-layer embeddings, and they cover its whole vocabulary."""
    if not getattr(text_config, "hidden_size_per_layer_input", None):
        return False
    return text_config.vocab_size_per_layer_input == text_config.vocab_size


def short_context(text_config: Any) -> int | None:
    """The length beyond which LongRoPE uses other rotary frequencies, for the whole of a sequence."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    for settings in (rope, *rope.values()):  # each type of layer may have its own
        if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
            return settings["original_max_position_embeddings"]
    return None


def layer_windows(text_config: Any) -> list[int | None]:
    """How many tokens each attention layer sees, with None for all."""
    window = getattr(text_config, "sliding_window", None)
    kinds = getattr(text_config, "layer_types", None) or []
    windows = {"sliding_attention": window, "full_attention": None}
    return [windows[kind] for kind in kinds if kind in windows] or [window]


def _untagged(value: dict[str, Any]) -> Any:
    return float(value[FLOAT_TAG]) if value.keys() == {FLOAT_TAG} else value


def _without_dropped_keys(config: dict[str, Any]) -> dict[str, Any]:
    for key, limit in LIMITS.items():
        if isinstance(config.get(key), int):
            check_limit(key, config[key], limit)
    if config.keys() == {FLOAT_TAG}:
        return config
    return {
        key: _without_dropped_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in DROPPED_KEYS and not key.startswith("_")
    }
