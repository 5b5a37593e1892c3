"""What saving, loading and quantizing need to know about a kind of model. The base class suits any model."""

import inspect
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from lmexp.checks import UserError
from lmexp.models.folds import Fold

# In a config.json of transformers, it names the lmexp class that wrote it and loads it again.
OWN_TYPE_KEY = "lmexp_model_type"
# Saving adds these keys to config.json. They are not arguments of the model's constructor.
FOLDER_KEYS = (
    "model_type", "dtype", "bos_token_id", "eos_token_id", "quantization_config", "lmexp_compute_dtype",
)  # fmt: skip


class SpecialLayers(NamedTuple):
    """The names of the blocks' linear layers that an adapter or a quantized layer cannot simply replace."""

    not_linear: frozenset[str] = frozenset()  # they subclass nn.Linear, but compute something else
    read_directly: frozenset[str] = frozenset()  # the model reads their `weight`, so they stay float
    not_in_peft: frozenset[str] = frozenset()  # PEFT refuses or ignores an adapter on them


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

    def current_names(self, model: nn.Module, names: Iterable[str]) -> dict[str, str | None]:
        """Today's stored name for each layer that an adapter names, or None if no text passes through it."""
        return {name: name for name in names}

    def special_layers(self, model: nn.Module) -> SpecialLayers:
        return SpecialLayers()

    def grow_token_tables(self, model: nn.Module) -> None:
        """Called when the embedding has grown, for a model that looks token ids up elsewhere too."""

    def other_flops(self, model: Any, lengths: Sequence[int]) -> float:
        """What training on documents of these lengths costs beyond a rate for each token and for each pair of them."""
        return 0

    def folds(self, block: nn.Module) -> list[Fold]:
        """Where AWQ and smoothing can move scales in one of the model's blocks."""
        raise UserError(
            f"lmexp does not know where to fold scales in a {type(block).__name__}, which AWQ and smoothing "
            "need. Use int4_gptq, int4_rtn or fp8, or int8_dynamic with calibration.samples=0."
        )
