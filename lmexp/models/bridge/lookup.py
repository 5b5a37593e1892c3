"""Finds out whether transformers can run a config.json. Importing it takes seconds, so that happens only now."""

from importlib.util import find_spec
from typing import Any

from lmexp.checks import UserError, how_to_install
from lmexp.models.base import MODEL_TYPES, LanguageModel

SPEECH_TYPES = ("whisper", "voxtral")


def transformers_class(config: dict[str, Any]) -> type[LanguageModel]:
    model_type = str(config.get("model_type"))
    if model_type in SPEECH_TYPES:
        raise UserError(
            f"{model_type} is a speech model, which only task=draft takes, with task.audio and task.draft. "
            "For other tasks, name a language model."
        )
    known = ", ".join(sorted(MODEL_TYPES))
    unsupported = f"the architecture {model_type!r} is not supported. lmexp has {known}"
    plugin = "For a class of your own, import it or name its module in plugins=[…]."
    if not find_spec("transformers"):
        install = how_to_install("transformers")
        raise UserError(f"{unsupported}. {plugin} Others need transformers. {install}")

    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    if causal_class is None and config.get("auto_map"):
        raise UserError(
            f"the architecture {model_type!r} needs the model's own code, which lmexp never runs."
        )
    named = config.get("architectures") or [causal_class]
    # A multimodal checkpoint names the class around its text model, which AutoModelForCausalLM loads as well.
    is_wrapper = "text_config" in config and str(named[0]).endswith("ForConditionalGeneration")
    if causal_class is None or not (causal_class in named or is_wrapper) or config.get("is_encoder_decoder"):
        raise UserError(f"{unsupported}, and the causal language models of transformers. {plugin}")

    from lmexp.models.bridge.model import TransformersModel

    return TransformersModel
