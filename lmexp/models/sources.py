"""Where the model of a job comes from: random weights, a state dict, or a model that exists already."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch

from lmexp.checks import UserError
from lmexp.data.tokenizer import Tokenizer
from lmexp.models.base import LanguageModel
from lmexp.models.formats.adapter_base import model_fingerprint
from lmexp.models.formats.empty import build_empty
from lmexp.models.formats.folder import (
    check_reloadable,
    is_quantized,
    load_for_training,
    load_tokenizer,
    locate_loadable,
    read_config,
)
from lmexp.models.formats.weights import copy_weights, read_state_dict, weight_files
from lmexp.models.transforms import extend_context, set_dropout
from lmexp.runtime.files import file_digest
from lmexp.runtime.seeds import seeded

LONGEST_DEFAULT_SEQ_LEN = 2048
EMBEDDING_NAMES = ("embedding.weight", "embed_tokens.weight")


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
        check_reloadable(build_empty(self.model_class, {"vocab_size": 256}))

    def build(self, vocab_size: int, seq_len: int, dropout: float, seed: int) -> LanguageModel:
        with seeded(torch.device("cpu"), seed, "initial weights"):
            return self.model_class(vocab_size=vocab_size)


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
    """`model=pretrained`: a model folder, a run, a sweep or a Hub id."""

    location_keys = ("path",)

    def __init__(self, path: str | None = None) -> None:
        self.path = path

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
        context = read_config(self.folder)[1].get("max_positions") or LONGEST_DEFAULT_SEQ_LEN
        return min(context, LONGEST_DEFAULT_SEQ_LEN)

    def own_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def check_trainable(self) -> None:
        if is_quantized(self.folder):
            raise UserError(
                f"{self.path} is quantized, and cannot be trained whole. Add adapter=lora, or use the float model."
            )

    def build(self, vocab_size: int, seq_len: int, dropout: float, seed: int) -> LanguageModel:
        model = extend_context(load_for_training(self.folder), seq_len)
        return set_dropout(model, dropout)
