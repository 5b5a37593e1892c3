"""What lmexp's tools know of a kind of model beyond its forward pass. The base class suits any model."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor, nn

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.models.folds import Fold

if TYPE_CHECKING:
    from lmexp.models.base import LanguageModel

# The model folder adds these to config.json. They are not the constructor's.
FOLDER_KEYS = (
    "model_type", "dtype", "bos_token_id", "eos_token_id", "quantization_config", "lmexp_compute_dtype",
)  # fmt: skip


class FastStep(Protocol):
    """A quicker way to the logits of a few tokens, on the model's own weights and caches."""

    def takes(self, batch: Batch) -> bool: ...

    def __call__(self, batch: Batch, caches: Sequence[Any], rows: Sequence[int]) -> Tensor: ...


class Architecture:
    is_standard = False  # whether transformers and llama.cpp have this very architecture
    runs_in_transformers = False  # whether it is a model of transformers, behind the bridge
    blocks_are_independent = False  # whether all that a block takes from the others is the hidden state

    def for_subclass(self) -> "Architecture":
        """What still holds for a subclass of the model, which may compute something else."""
        return self

    def model_types(self, model_class: type["LanguageModel"]) -> Sequence[str]:
        """The values of `model_type` in config.json that this class loads."""
        return [model_class.model_type]

    def write_config(self, model: "LanguageModel") -> dict[str, Any]:
        return {"model_type": model.model_type, **model.config}

    def read_config(self, model_class: type["LanguageModel"], stored: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments, from config.json."""
        parameters = inspect.signature(model_class.__init__).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return {
            name: value
            for name, value in stored.items()
            if name in parameters or (takes_any and name not in FOLDER_KEYS)
        }

    def load_float(self, model_class: Any, arguments: dict[str, Any], folder: Path) -> "LanguageModel | None":
        """The model of a folder that is not quantized, if copying its weights by name would not do."""
        return None

    def stored_name(self, name: str) -> str:
        """What a module or weight is called in the model's file."""
        return name

    def stored_weights(self, model: "LanguageModel", weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's weights as its file has them."""
        return {self.stored_name(name): weight for name, weight in weights.items()}

    def folds(self, block: nn.Module) -> list[Fold]:
        """Where AWQ and smoothing can move scales in one of the model's blocks."""
        raise UserError(
            f"lmexp does not know where to fold scales in a {type(block).__name__}, which AWQ and smoothing "
            "need. Use int4_gptq, int4_rtn or fp8, or int8_dynamic with calibration.samples=0."
        )

    def fast_step(self, model: Any) -> FastStep | None:
        """For the model's present device and type, if there is one."""
        return None
