"""What a task is given: its run folder, the hardware, and the components of its config, built on first use."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import torch

from lmexp.checks import UserError, listed
from lmexp.components import bind, build_settings, factory
from lmexp.data.findings import show_findings
from lmexp.data.mixture import build_data
from lmexp.data.source import DataSource
from lmexp.data.store.corpus import Corpus, why_empty
from lmexp.data.tokenizer import Tokenizer
from lmexp.data.tokenizer_settings import TokenizerSettings
from lmexp.data.tokens import TokenData
from lmexp.evaluation.benchmarks.load import load_suites
from lmexp.evaluation.benchmarks.suite import Suite
from lmexp.inference.drafts import load_draft
from lmexp.inference.engine import InferenceEngine
from lmexp.models.adapters.lora import Lora
from lmexp.models.base import LanguageModel
from lmexp.models.formats.folder import load_model, load_tokenizer
from lmexp.models.sources import ModelSource, Pretrained, RandomWeights, StateDictWeights, model_factory
from lmexp.optim.roles import ForRoles, OptimizerFactory
from lmexp.runtime.hardware import Hardware
from lmexp.tasks.settings import TaskSettings
from lmexp.tracking import console, runs
from lmexp.tracking.comparability import HELD_OUT_SAMPLE, HELD_OUT_TEXT
from lmexp.tracking.older_runs import as_first_read
from lmexp.tracking.run import Run


def check_context(model: LanguageModel, seq_len: int, role: str = "model") -> None:
    if model.max_positions is not None and seq_len > model.max_positions:
        raise UserError(
            f"seq_len={seq_len} is beyond the {role}'s context of {model.max_positions}. Lower it."
        )


def note_data(job: "Job", corpus: Corpus) -> None:
    """Record which data the run's metrics are measured on, so that a comparison can tell."""
    inputs, limit = job.run.inputs, job.settings.eval_max_tokens
    is_sampled = limit is not None and len(corpus.val.tokens) - len(corpus.val) > limit
    inputs.data_source = job.data.fingerprint
    inputs.measured_on[HELD_OUT_TEXT] = corpus.held_out_fingerprint
    inputs.measured_on[HELD_OUT_SAMPLE] = str(limit) if is_sampled else "all"


@dataclass
class Job:
    run: Run
    hardware: Hardware
    after_finish: list[Callable[[], None]] = field(default_factory=list)  # called once the result is saved

    @property
    def config(self) -> dict[str, Any]:
        return self.run.config

    @cached_property
    def settings(self) -> TaskSettings:
        """The flat keys. Those that the script lacks have their defaults."""
        names = (each.name for each in fields(TaskSettings))
        return bind(TaskSettings, {name: self.config[name] for name in names if name in self.config})()

    @cached_property
    def data(self) -> DataSource:
        return build_data(self.config.get("data"))

    @cached_property
    def source(self) -> ModelSource:
        bound = model_factory(self.config.get("model"))
        if isinstance(bound.func, type) and issubclass(bound.func, ModelSource):
            return bound()
        if self.settings.init_weights:
            return StateDictWeights(bound, self.settings.init_weights)
        return RandomWeights(bound)

    @cached_property
    def adapter(self) -> Lora | None:
        return build_settings(Lora, self.config, "adapter") if self.config.get("adapter") else None

    @cached_property
    def optimizer(self) -> OptimizerFactory:
        optimizer = factory(self.config.get("optimizer"), "optimizer")
        is_muon = isinstance(optimizer.func, type) and issubclass(optimizer.func, torch.optim.Muon)
        roles = self.config["optimizer"].get("_roles_", ["matrix"] if is_muon else None)
        if roles is None:
            return optimizer
        try:
            return bind(ForRoles, {"roles": roles})(
                optimizer, lr=self.settings.lr, weight_decay=self.settings.weight_decay
            )
        except UserError as error:
            raise UserError(f"optimizer._roles_: {error}") from None

    @cached_property
    def tokenizer_settings(self) -> TokenizerSettings:
        return build_settings(TokenizerSettings, {"tokenizer": {}} | self.config, "tokenizer")

    @cached_property
    def benchmarks(self) -> list[Suite]:
        """Those that a training run ends with."""
        return load_suites(listed(self.settings.benchmarks or None))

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
        return self.tokenizer_of(self.model)

    def tokenizer_of(self, model: Pretrained) -> Tokenizer:
        """With the template settings, for a model whose embeddings stay as they are."""
        own = load_tokenizer(model.folder)
        tokenizer = self.tokenizer_settings.apply(own)
        if len(tokenizer) > len(own):
            raise UserError(
                f"tokenizer.chat_template uses {tokenizer.backend.id_to_token(len(own))}, which {model.path} lacks. "
                "Fine-tune it with that template first."
            )
        return tokenizer

    def load_model(self, dtype: torch.dtype) -> LanguageModel:
        return self.model.load(self.hardware.device, dtype)

    def engine(self, draft: str | None = None, draft_length: int = 3) -> InferenceEngine:
        device, dtype = self.hardware.device, self.hardware.inference_dtype
        model = self.load_model(dtype)
        drafter = load_draft(draft, self.tokenizer, device, dtype) if draft else None
        return InferenceEngine(model, self.tokenizer, draft=drafter, draft_length=draft_length)

    def engine_of(self, model: Pretrained) -> InferenceEngine:
        """Of another model than the job's, such as a baseline. It keeps its own chat template."""
        loaded = load_model(model.folder, self.hardware.device, self.hardware.inference_dtype)
        return InferenceEngine(loaded, load_tokenizer(model.folder))

    def corpus(self) -> Corpus:
        needs_template = self.data.kind == "chat" and not isinstance(self.data, TokenData)
        if needs_template and not self.tokenizer.chat_template:
            raise UserError(
                f"{self.data} is chat data, but the model has no chat template. "
                "Fine-tune it with task=sft, or name one with tokenizer.chat_template."
            )
        corpus = self.data.prepare(self.tokenizer, self.seq_len)
        if not len(corpus.val):
            raise UserError(why_empty(corpus, str(self.data)))
        note_data(self, corpus)
        show_findings(self.data, corpus)
        self._warn_of_changed_data()
        return corpus

    def fingerprints(self, corpus: Corpus) -> dict[str, str]:
        tokenizer = self.tokenizer.vocabulary_fingerprint
        return {"data": corpus.fingerprint, "model": self.model.fingerprint, "tokenizer": tokenizer}

    def _warn_of_changed_data(self) -> None:
        origin = self.model.folder.parent
        trained = runs.read_config(origin).get("data") if runs.is_run(origin) else None
        inherited = trained and as_first_read(trained) == self.config["data"]
        if inherited and runs.read_record(origin).get("data_source") not in (None, self.data.fingerprint):
            console.warn(
                f"{self.data} has changed since the model was made, "
                "so the validation split may hold text that it was trained on."
            )
