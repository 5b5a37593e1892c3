"""Where the model of a job comes from: random weights, a state dict, or a model that exists already."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from lmexp.checks import Count, UserError
from lmexp.components import factory
from lmexp.data.tokenizer import Tokenizer
from lmexp.models.base import LanguageModel
from lmexp.models.formats.adapter_base import model_fingerprint, recorded_base
from lmexp.models.formats.empty import build_empty
from lmexp.models.formats.folder import (
    is_quantized,
    load_for_training,
    load_model,
    load_tokenizer,
    locate_loadable,
    read_config,
)
from lmexp.models.formats.reloading import check_reloadable, check_same_shapes
from lmexp.models.formats.weights import copy_weights, read_state_dict, weight_files
from lmexp.models.llama.model import Windows
from lmexp.models.parts import check_outputs, import_parts
from lmexp.models.transforms import change_context, extend_context, set_dropout
from lmexp.runtime.files import file_digest
from lmexp.runtime.seeds import seeded

LONGEST_DEFAULT_SEQ_LEN = 2048
EMBEDDING_NAMES = ("embedding.weight", "embed_tokens.weight")


def model_factory(node: Any) -> partial[Any]:
    """The class that `model` names with its arguments bound, and with the modules of its parts imported."""
    if isinstance(node, dict) and "_target_" in node:
        target = factory({"_target_": node["_target_"]}, "model").func
        optional = getattr(target, "optional_keys", ())
        node = {key: value for key, value in node.items() if value is not None or key not in optional}
        import_parts({key: node.get(key) for key in getattr(target, "code_keys", ())})
    return factory(node, "model")


class ModelSource:
    path: str | None = None  # of the first weights, unless they are random

    @cached_property
    def fingerprint(self) -> str | None:
        """Of the first weights, unless they are random."""
        return None

    @property
    def default_seq_len(self) -> int:
        return LONGEST_DEFAULT_SEQ_LEN

    def own_tokenizer(self) -> Tokenizer | None:
        return None

    def check_trainable(self) -> None:
        """Quickly, so that a wrong setting is found before the data is tokenized."""
        raise NotImplementedError

    def build(self, vocab_size: int, seq_len: int, dropout: float, seed: int) -> LanguageModel:
        """The model to train, on the CPU. Trained weights keep the vocabulary that they have."""
        raise NotImplementedError


class RandomWeights(ModelSource):
    def __init__(self, model_class: Callable[..., LanguageModel]) -> None:
        self.model_class = model_class  # with every argument bound but vocab_size

    def check_trainable(self) -> None:
        model = build_empty(self.model_class, {"vocab_size": 256}).eval()
        check_outputs(model)
        check_same_shapes(model)

    def build(self, vocab_size: int, seq_len: int, dropout: float, seed: int) -> LanguageModel:
        with seeded(torch.device("cpu"), seed, "initial weights"):
            model = self.model_class(vocab_size=vocab_size)
        check_reloadable(model)
        return model


class StateDictWeights(RandomWeights):
    """`init_weights=`: the config's model, filled from a .pt file."""

    path: str

    def __init__(self, model_class: Callable[..., LanguageModel], path: str) -> None:
        super().__init__(model_class)
        self.path = path

    @cached_property
    def fingerprint(self) -> str:
        return file_digest(Path(self.path))

    def check_trainable(self) -> None:
        super().check_trainable()
        if not Path(self.path).is_file():
            raise UserError(f"init_weights: there is no file {self.path}.")

    def build(self, vocab_size: int, seq_len: int, dropout: float, seed: int) -> LanguageModel:
        weights = read_state_dict(Path(self.path))
        sizes = (len(weight) for name, weight in weights.items() if name.endswith(EMBEDDING_NAMES))
        model = super().build(next(sizes, vocab_size), seq_len, dropout, seed)
        copy_weights(model, weights, Path(self.path))
        return model


class Pretrained(ModelSource):
    """`model=pretrained`: a model folder, a run, a sweep or a Hub id. The other keys change its context."""

    location_keys = ("path",)
    optional_keys = ("max_positions", "rope_scaling", "windows")
    context: Mapping[str, Any] = {}  # those of the three that are given

    def __init__(
        self,
        path: str | None = None,
        max_positions: Count | None = None,
        rope_scaling: dict[str, Any] | None = None,
        windows: Windows = None,
    ) -> None:
        self.path = path
        given = {"max_positions": max_positions, "rope_scaling": rope_scaling, "windows": windows}
        self.context = {key: value for key, value in given.items() if value is not None}

    @cached_property
    def folder(self) -> Path:
        if not self.path:
            raise UserError("model=pretrained needs model.path=<a model folder, a run, a sweep or a Hub id>.")
        folder = locate_loadable(self.path)
        read_config(folder)  # an architecture that lmexp lacks is the first thing to say
        weight_files(folder)
        return folder

    @cached_property
    def fingerprint(self) -> str:
        return model_fingerprint(self.folder)

    @property
    def default_seq_len(self) -> int:
        if "max_positions" in self.context:
            return self.context["max_positions"]
        model_class, arguments = read_config(self.folder)
        of_adapter = recorded_base(self.folder).get("context")
        if changes := [each for each in (of_adapter, self.context) if each]:
            model = build_empty(model_class, arguments)
            for settings in changes:
                change_context(model, settings)
            arguments = model.config
        return min(arguments.get("max_positions") or LONGEST_DEFAULT_SEQ_LEN, LONGEST_DEFAULT_SEQ_LEN)

    def own_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def check_trainable(self) -> None:
        if is_quantized(self.folder):
            raise UserError(
                f"{self.path} is quantized, and cannot be trained whole. Add adapter=lora, or use the float model."
            )

    def build(self, vocab_size: int, seq_len: int, dropout: float, seed: int) -> LanguageModel:
        if seq_len > self.context.get("max_positions", seq_len):
            raise UserError(f"seq_len={seq_len} is beyond model.max_positions. Lower it, or raise that.")
        model = extend_context(self._with_context(load_for_training(self.folder)), seq_len)
        return set_dropout(model, dropout)

    def load(self, device: torch.device, dtype: torch.dtype = torch.float32) -> LanguageModel:
        """The model to evaluate, as `load_model` gives it."""
        return self._with_context(load_model(self.folder, device, dtype))

    def _with_context(self, model: LanguageModel) -> LanguageModel:
        if not self.context:
            return model
        change_context(model, self.context)
        is_subclass = not (model.architecture.is_standard or model.architecture.runs_in_transformers)
        if is_subclass:  # its constructor may not take these settings
            check_reloadable(model)
        return model
