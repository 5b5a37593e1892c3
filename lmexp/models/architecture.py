"""What saving, loading and quantizing need to know about a kind of model. The base class suits any model."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lmexp.checks import UserError
from lmexp.models.folds import Fold

# In a config.json of transformers, it names the lmexp class that wrote it and loads it again.
OWN_TYPE_KEY = "lmexp_model_type"
# Saving adds these keys to config.json. They are not arguments of the model's constructor.
FOLDER_KEYS = (
    "model_type", "dtype", "bos_token_id", "eos_token_id", "quantization_config", "lmexp_compute_dtype",
)  # fmt: skip


class Architecture:
    is_standard = False  # whether this is Llama or NanoChat itself, and no subclass that may compute more
    runs_in_transformers = False  # whether transformers runs the model's blocks
    blocks_are_independent = False  # whether blocks pass nothing to one another but the hidden states

    def for_subclass(self) -> "Architecture":
        """The architecture of a subclass of the model, which may compute something else."""
        return self

    def model_types(self, model_type: str) -> Sequence[str]:
        """The values of `model_type` in config.json that a class with this `model_type` loads."""
        return [model_type]

    def fits_transformers(self, arguments: dict[str, Any]) -> bool:
        """Whether a model with these arguments is saved in a format of transformers."""
        return self.runs_in_transformers

    def write_config(self, model_type: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """The contents of config.json, from the constructor's arguments."""
        return {"model_type": model_type, **arguments}

    def read_config(self, model_class: type[nn.Module], stored: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments, from config.json."""
        parameters = inspect.signature(model_class.__init__).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        unknown = stored.keys() - parameters.keys() - set(FOLDER_KEYS)
        if unknown and model_class.__module__.startswith("lmexp."):
            raise UserError(
                f"{min(unknown)} is no setting of {model_class.__name__}. Upgrade lmexp, or remove it."
            )
        return {
            name: value
            for name, value in stored.items()
            if name in parameters or (takes_any and name not in FOLDER_KEYS)
        }

    def load_float(self, model_class: Any, arguments: dict[str, Any], folder: Path) -> Any:
        """Load an unquantized model in a way of its own, or return None to have its weights copied by name."""
        return None

    def stored_name(self, name: str) -> str:
        """What a module or weight is called in the model's file."""
        return name

    def stored_weights(self, model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's weights, with the names and layout of its file."""
        return {self.stored_name(name): weight for name, weight in weights.items()}

    def folds(self, block: nn.Module) -> list[Fold]:
        """Where AWQ and smoothing can move scales in one of the model's blocks."""
        raise UserError(
            f"lmexp does not know where to fold scales in a {type(block).__name__}, which AWQ and smoothing "
            "need. Use int4_gptq, int4_rtn or fp8, or int8_dynamic with calibration.samples=0."
        )
