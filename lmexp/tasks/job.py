"""What a task is given: its run folder, the hardware, and the components of its config, built on first use."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import torch

from lmexp.checks import UserError
from lmexp.components import bind, build, factory
from lmexp.data.examples import why_empty
from lmexp.data.source import DataSource
from lmexp.data.store import Corpus
from lmexp.data.tokenizer import Tokenizer
from lmexp.inference.engine import InferenceEngine
from lmexp.models.base import LanguageModel
from lmexp.models.formats.folder import load_model, load_tokenizer
from lmexp.models.sources import ModelSource, Pretrained, RandomWeights, StateDictWeights
from lmexp.optim.roles import OptimizerFactory
from lmexp.runtime.hardware import Hardware
from lmexp.tracking import console, runs
from lmexp.tracking.run import Run
from lmexp.training.settings import Settings


def check_context(model: LanguageModel, seq_len: int, role: str = "model") -> None:
    if model.max_positions is not None and seq_len > model.max_positions:
        raise UserError(
            f"seq_len={seq_len} is beyond the {role}'s context of {model.max_positions}. Lower it."
        )


@dataclass
class Job:
    run: Run
    hardware: Hardware
    after_finish: list[Callable[[], None]] = field(default_factory=list)  # called once the result is saved

    @property
    def config(self) -> dict[str, Any]:
        return self.run.config

    @cached_property
    def settings(self) -> Settings:
        """The flat keys. Those that the script lacks have their defaults."""
        names = (each.name for each in fields(Settings))
        return bind(Settings, {name: self.config[name] for name in names if name in self.config})()

    @cached_property
    def data(self) -> DataSource:
        return build(self.config.get("data"), "data")

    @cached_property
    def source(self) -> ModelSource:
        model_factory = factory(self.config.get("model"), "model")
        if isinstance(model_factory.func, type) and issubclass(model_factory.func, ModelSource):
            return model_factory()
        if self.settings.init_weights:
            return StateDictWeights(model_factory, self.settings.init_weights)
        return RandomWeights(model_factory)

    @cached_property
    def optimizer(self) -> OptimizerFactory:
        return factory(self.config.get("optimizer"), "optimizer")

    @property
    def seq_len(self) -> int:
        return self.settings.seq_len or self.source.default_seq_len

    # The rest is for tasks that work on a saved model.

    @property
    def model(self) -> Pretrained:
        assert isinstance(self.source, Pretrained)
        return self.source

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.model.folder)

    def load_model(self, dtype: torch.dtype) -> LanguageModel:
        return load_model(self.model.folder, self.hardware.device, dtype)

    def engine(self) -> InferenceEngine:
        return InferenceEngine(self.load_model(self.hardware.inference_dtype), self.tokenizer)

    def corpus(self) -> Corpus:
        if self.data.kind == "chat" and not self.tokenizer.chat_template:
            raise UserError(
                f"{self.data} is chat data, but the model has no chat template. Fine-tune it with task=sft."
            )
        corpus = self.data.prepare(self.tokenizer, self.seq_len)
        if not len(corpus.val):
            raise UserError(why_empty(corpus, str(self.data)))
        self.run.data_source = self.data.fingerprint
        self._warn_of_changed_data()
        return corpus

    def fingerprints(self, corpus: Corpus) -> dict[str, str]:
        tokenizer = self.tokenizer.vocabulary_fingerprint
        return {"data": corpus.fingerprint, "model": self.model.fingerprint, "tokenizer": tokenizer}

    def _warn_of_changed_data(self) -> None:
        origin = self.model.folder.parent
        inherited = runs.is_run(origin) and runs.read_config(origin).get("data") == self.config["data"]
        if inherited and runs.read_record(origin).get("data_source") not in (None, self.data.fingerprint):
            console.warn(
                f"{self.data} has changed since the model was made, "
                "so the validation split may hold text that it was trained on."
            )
