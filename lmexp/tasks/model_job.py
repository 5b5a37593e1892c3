"""What a task is given that works on a finished model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from lmexp.checks import Count, UserError, Whole
from lmexp.data.source import DataSource
from lmexp.data.store import Corpus
from lmexp.data.tokenizer import Tokenizer
from lmexp.inference.engine import InferenceEngine
from lmexp.models.base import LanguageModel
from lmexp.models.folder import load_model, load_tokenizer
from lmexp.models.pretrained import Pretrained
from lmexp.runtime.hardware import Hardware
from lmexp.tasks.summaries import why_empty
from lmexp.tracking import console, runs
from lmexp.tracking.run import Run


@dataclass(frozen=True)
class ModelSettings:
    """The flat keys of conf/evaluate.yaml."""

    seq_len: Count | None = None
    eval_max_tokens: Count | None = None
    seed: Whole = 0
    scorers: tuple[str, ...] = ()


def check_context(model: LanguageModel, seq_len: int, role: str = "model") -> None:
    if model.max_positions is not None and seq_len > model.max_positions:
        raise UserError(
            f"seq_len={seq_len} is beyond the {role}'s context of {model.max_positions}. Lower it."
        )


@dataclass
class ModelJob:
    run: Run
    hardware: Hardware
    settings: ModelSettings
    model: Pretrained
    open_data: Callable[[], DataSource]  # not every task reads data, and a run's may be gone

    @cached_property
    def data(self) -> DataSource:
        return self.open_data()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.model.folder)

    @property
    def seq_len(self) -> int:
        return self.settings.seq_len or self.model.default_seq_len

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
        inherited = runs.is_run(origin) and runs.read_config(origin).get("data") == self.run.config["data"]
        if inherited and runs.read_record(origin).get("data_source") not in (None, self.data.fingerprint):
            console.warn(
                f"{self.data} has changed since the model was made, "
                "so the validation split may hold text that it was trained on."
            )
