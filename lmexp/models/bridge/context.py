"""A longer context for a model that is run through transformers, if its layers share one set of rotary positions."""

from typing import Any

from lmexp.checks import UserError
from lmexp.models.bridge.architecture import build_config
from lmexp.models.rotary import ORIGINAL, complete_scaling, extended_scaling

KEPT_KEYS = ("rope_theta", "partial_rotary_factor")  # the rotary settings that are no part of a scaling
REPLACED_KEYS = ("rope_scaling", "rope_parameters", ORIGINAL)


def rotary_name(model: Any) -> str | None:
    """The name in `model.body` of its one rotary module, or None if it has another kind of positions."""
    rope = getattr(build_config(model.config["stored"]).get_text_config(), "rope_parameters", None) or {}
    names = [name for name, module in model.body.named_modules() if hasattr(module, "inv_freq")]
    return names[0] if "rope_type" in rope and len(names) == 1 and model.max_positions else None


def set_rotary_context(
    model: Any, name: str, max_positions: int | None, given: dict[str, Any] | None
) -> None:
    """Changes the model's config.json, and has transformers build the rotary module from that."""
    stored = model.config["stored"]
    is_nested = isinstance(stored.get("text_config"), dict)
    text = dict(stored["text_config"] if is_nested else stored)
    rope = dict(build_config(stored).get_text_config().rope_parameters)
    scaling = None
    if given is not None:
        if "mscale_all_dim" in rope | given:  # some attention layers read it when they are built
            raise UserError(f"The scaling of {model.model_type} cannot be changed. Drop model.rope_scaling.")
        current = {key: value for key, value in rope.items() if key not in KEPT_KEYS}
        scaling, max_positions = extended_scaling(
            given, max_positions, complete_scaling(current, model.max_positions), model.max_positions
        )
        rope = {key: rope[key] for key in KEPT_KEYS if key in rope} | (scaling or {"rope_type": "default"})
        text = {key: value for key, value in text.items() if key not in REPLACED_KEYS}
    elif rope["rope_type"] not in ("default", "linear", "llama3", "yarn"):
        raise UserError(
            f"{rope['rope_type']} scaling depends on the context's length. Drop model.max_positions."
        )
    text.pop("rope_scaling", None)
    text |= {"rope_parameters": rope, "max_position_embeddings": max_positions}
    stored = stored | {"text_config": text} if is_nested else text

    rotary_class = type(model.body.get_submodule(name))
    model.body.set_submodule(name, rotary_class(build_config(stored).get_text_config()).to(model.device))
    model.max_positions = max_positions
    model.config |= {"stored": stored, "max_positions": max_positions}
    if given is not None:
        model.config["rope_scaling"] = scaling
