"""What a task of train.py is given, and the steps from there to a finished run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lmexp.checks import Count, Interrupted, UserError
from lmexp.data.examples import show_supervision
from lmexp.data.sampler import Sampler
from lmexp.data.source import DataSource
from lmexp.data.store import Corpus
from lmexp.data.template import CHAT_TOKENS
from lmexp.data.tokenizer import Tokenizer
from lmexp.data.tokens import TokenData
from lmexp.models.base import LanguageModel
from lmexp.models.folder import build_empty, is_quantized, load_model, load_tokenizer
from lmexp.models.growth import grow_embeddings
from lmexp.models.layers import Block
from lmexp.models.pretrained import LONGEST_DEFAULT_SEQ_LEN, Pretrained
from lmexp.models.weights import copy_weights, read_state_dict
from lmexp.runtime import processes
from lmexp.runtime.files import file_digest
from lmexp.runtime.hardware import Hardware
from lmexp.runtime.seeds import seeded
from lmexp.tasks import summaries
from lmexp.tracking import console
from lmexp.tracking.run import Run
from lmexp.training.checkpoints import Checkpoints
from lmexp.training.loop import Loop
from lmexp.training.settings import Settings
from lmexp.training.trainer import Objective, OptimizerFactory, Trainer

EVALUATIONS = 5  # in a run, unless that would put them further apart than…
LONGEST_EVAL_INTERVAL = 500
KEPT_CHECKPOINTS = 2


@dataclass(frozen=True)
class TokenizerSettings:
    path: str | None = None
    vocab_size: Count = 2048


@dataclass(frozen=True)
class Prepared:
    corpus: Corpus
    tokenizer: Tokenizer
    original_tokenizer: Tokenizer  # before chat tokens were added
    seq_len: int


@dataclass(frozen=True)
class TrainJob:
    run: Run
    hardware: Hardware
    settings: Settings
    data: DataSource
    tokenizer: TokenizerSettings
    model: Pretrained | Callable[..., LanguageModel]  # called with vocab_size
    optimizer: OptimizerFactory

    def __post_init__(self) -> None:
        """Meet the faults of the settings now, before the data is tokenized."""
        if not isinstance(self.model, Pretrained):
            build_empty(self.model, {"vocab_size": 256})
        elif self.tokenizer.path or self.settings.init_weights:
            raise UserError(
                "model=pretrained brings its own tokenizer and weights. Drop tokenizer.path and init_weights."
            )
        elif is_quantized(self.model.folder):
            raise UserError(
                f"{self.model.path} is quantized, and cannot be trained. Train the float model, then quantize it."
            )
        if self.settings.init_weights and not Path(self.settings.init_weights).is_file():
            raise UserError(f"init_weights: there is no file {self.settings.init_weights}.")
        optimizer = self.optimizer([{"params": [torch.nn.Parameter(torch.zeros(2, 2))]}])
        if self.hardware.precision == "pure_bf16" and not getattr(optimizer, "rounds_stochastically", False):
            raise UserError(
                f"With hardware.precision=pure_bf16, {type(optimizer).__name__}'s small updates would be "
                "rounded away. Use optimizer=luminav, or hardware.precision=bf16."
            )

    @property
    def source(self) -> str | None:
        """Where the first weights come from, unless they are random."""
        return self.model.path if isinstance(self.model, Pretrained) else self.settings.init_weights

    def prepare(self, tokenizer: Tokenizer | None = None) -> Prepared:
        """The token store. The first process builds it; the others then find it in the cache."""
        prepared: list[Prepared] = []
        processes.on_main(lambda: prepared.append(self._prepare(tokenizer)))
        return prepared[0] if prepared else self._prepare(tokenizer)

    def build_model(self, data: Prepared) -> LanguageModel:
        settings = self.settings
        if isinstance(self.model, Pretrained):
            model = load_model(self.model.folder)
            if model.max_positions is not None and data.seq_len > model.max_positions:
                console.warn(f"seq_len={data.seq_len} extends the model's context of {model.max_positions}.")
                model.max_positions = model.config["max_positions"] = data.seq_len
            for block in model.blocks:
                if isinstance(block, Block):
                    block.dropout = settings.dropout
        else:
            weights = read_state_dict(Path(settings.init_weights)) if settings.init_weights else None
            embeddings = (
                t
                for name, t in (weights or {}).items()
                if name.endswith(("embedding.weight", "embed_tokens.weight"))
            )
            with seeded(torch.device("cpu"), settings.seed, "initial weights"):
                model = self.model(vocab_size=len(next(embeddings, data.tokenizer)))
            if weights is None:
                return model
            copy_weights(model, weights, Path(str(settings.init_weights)))
        if len(data.original_tokenizer) > model.vocab_size:
            sizes = f"{len(data.original_tokenizer):,} ids, but {self.source} has embeddings for {model.vocab_size:,}"
            raise UserError(
                f"The tokenizer has {sizes}. Use the tokenizer that the weights were trained with."
            )
        grow_embeddings(model, data.original_tokenizer, data.tokenizer, settings.seed)
        return model

    def train(
        self,
        data: Prepared,
        objective: Objective,
        default_steps: Callable[[Sampler], int],
        *,
        build_model: Callable[[Prepared], LanguageModel] | None = None,
        fingerprints: dict[str, str] | None = None,
        measure: Callable[[LanguageModel], dict[str, float]] | None = None,
        judged_by: str = "val_loss",
        conclude: Callable[[], dict[str, Any]] = dict,
    ) -> dict[str, Any]:
        """Run the loop to its end and write the result. `conclude` adds to that, once best/ exists."""
        settings, run, corpus = self.settings, self.run, data.corpus
        if not len(corpus.train) or not len(corpus.val):
            raise UserError(summaries.why_empty(corpus, str(self.data)))
        sampler = Sampler(corpus.train, corpus.kind, settings.batch_size, data.seq_len, settings.seed)
        steps = settings.steps(sampler) or default_steps(sampler)
        fingerprints = processes.on_main(lambda: self._fingerprints(data)) | (fingerprints or {})
        if result := run.finished(fingerprints, steps):
            console.say(f"{run.path} has finished this experiment already.")
            summaries.show_result(run, result, corpus)
            return result

        model = (build_model or self.build_model)(data)
        eval_interval = settings.eval_interval or min(math.ceil(steps / EVALUATIONS), LONGEST_EVAL_INTERVAL)
        save_interval = settings.save_interval or eval_interval
        keep = KEPT_CHECKPOINTS if settings.keep_checkpoints is None else settings.keep_checkpoints
        checkpoints = Checkpoints(run, keep)
        processes.on_main(
            lambda: checkpoints.check_space(model.num_parameters(), math.ceil(steps / save_interval))
        )
        trainer = Trainer(model, self.optimizer, objective, sampler, settings, self.hardware)

        run.data_source = self.data.fingerprint
        run.start(fingerprints, steps)
        summaries.show_start(trainer, corpus, str(self.data), steps, self.source)
        if corpus.kind == "chat":
            show_supervision(corpus, data.tokenizer, count=1)
        loop = Loop(
            trainer,
            data.tokenizer,
            corpus,
            run,
            checkpoints,
            steps,
            eval_interval,
            save_interval,
            self.source,
            measure,
            judged_by,
        )
        result = run.finish(loop.train() | processes.on_main(conclude))
        if processes.is_main():
            checkpoints.prune(0 if run.record["sweep"] and settings.keep_checkpoints is None else keep)
        summaries.show_result(run, result, corpus)
        if loop.late_signal and run.launch.sweep:
            raise Interrupted(loop.late_signal)
        return result

    def _prepare(self, original: Tokenizer | None) -> Prepared:
        chat, seq_len = self.data.kind == "chat", self.settings.seq_len
        if isinstance(self.model, Pretrained):
            original, seq_len = (
                original or load_tokenizer(self.model.folder),
                seq_len or self.model.default_seq_len,
            )
        elif original is None and self.tokenizer.path:
            original = load_tokenizer(self.tokenizer.path)
        elif original is None:
            if self.settings.init_weights and not isinstance(self.data, TokenData):
                console.warn(
                    "init_weights brings no tokenizer, so one is trained on this data. "
                    "Unless the weights were trained with that very one, give tokenizer.path."
                )
            original = self.data.tokenizer(self.tokenizer.vocab_size - chat * len(CHAT_TOKENS))
        tokenizer, seq_len = original.for_chat() if chat else original, seq_len or LONGEST_DEFAULT_SEQ_LEN
        return Prepared(self.data.prepare(tokenizer, seq_len), tokenizer, original, seq_len)

    def _fingerprints(self, data: Prepared) -> dict[str, str]:
        fingerprints = {"data": data.corpus.fingerprint, "tokenizer": data.tokenizer.vocabulary_fingerprint}
        if isinstance(self.model, Pretrained):
            fingerprints["source model"] = self.model.fingerprint
        elif self.settings.init_weights:
            fingerprints["source model"] = file_digest(Path(self.settings.init_weights))
        return fingerprints
