"""The one training loop. Tasks differ in the data and the objective that they give it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lmexp.checks import Interrupted, UserError
from lmexp.data.sampler import evaluation_pieces
from lmexp.data.store import Corpus
from lmexp.data.tokenizer import Tokenizer
from lmexp.evaluation.loss import evaluate_loss
from lmexp.models.base import LanguageModel
from lmexp.models.folder import save_model
from lmexp.runtime import processes
from lmexp.runtime.files import read_json
from lmexp.tracking import console
from lmexp.tracking.run import Run
from lmexp.training.checkpoints import Checkpoints
from lmexp.training.previews import show_previews
from lmexp.training.progress import Progress
from lmexp.training.signals import StopRequests
from lmexp.training.trainer import Trainer

MAX_SKIPPED_IN_A_ROW = 20  # enough for fp16's loss scale to fall from 2¹⁶ to below 1


@dataclass
class Loop:
    trainer: Trainer
    tokenizer: Tokenizer
    corpus: Corpus
    run: Run
    checkpoints: Checkpoints
    steps: int
    eval_interval: int
    save_interval: int
    source: str | None  # the model that training started from
    measure: Callable[[LanguageModel], dict[str, float]] | None = None  # more `val_…` metrics of the task's
    judged_by: str = "val_loss"  # the one that decides best/ and early stopping
    late_signal: int = 0  # a request to stop that came while the last step was being saved

    def train(self) -> dict[str, Any]:
        """Train, or continue, to the last step. Gives the keys of result.json."""
        trainer, settings, run = self.trainer, self.trainer.settings, self.run
        restored = self.checkpoints.restore(trainer)
        progress = self.progress = restored or Progress()
        run.rewind(progress.step if restored else -1)

        with StopRequests() as requests, console.bar("step", self.steps, progress.step) as bar:
            if not restored:
                run.log({"step": 0, "tokens": 0, "seconds": 0.0, **self._evaluate()})
                bar.restart_clock()
            while not self._done():
                step, started = progress.step + 1, time.perf_counter()
                metrics = trainer.step(step, settings.learning_rate(step, self.steps))
                progress.record_step(metrics, time.perf_counter() - started)
                self._check_divergence()

                evaluating = step % self.eval_interval == 0 or step == self.steps
                if evaluating or step % settings.log_interval == 0 or step == 1 or metrics["skipped"]:
                    row = self._row(metrics)
                    bar.update(
                        step, f"loss {row['train_loss']:.4f}  {row['tokens_per_second']:,.0f} tokens/s"
                    )
                    run.log(row | (self._evaluate() if evaluating else {}))
                bar.update(step)

                run.so_far = {
                    "step": step,
                    "tokens": progress.tokens,
                    f"best_{self.judged_by}": progress.best_loss,
                }
                signal = requests.received()
                if signal or (step % self.save_interval == 0 and not self._done()):
                    self._checkpoint()
                if signal:
                    raise Interrupted(signal)
            result = self._finish(saved=restored is not None and progress.step == bar.first)
            self.late_signal = requests.received()
            return result

    def _done(self) -> bool:
        patience = self.trainer.settings.early_stopping_patience or math.inf
        return self.progress.step >= self.steps or self.progress.evaluations_since_best >= patience

    def _row(self, metrics: dict[str, Any]) -> dict[str, Any]:
        progress = self.progress
        progress.peak_memory_bytes = max(
            progress.peak_memory_bytes, self.trainer.hardware.peak_memory_bytes()
        )
        return {
            "step": progress.step,
            **{key: value for key, value in metrics.items() if key not in ("skipped", "step_tokens")},
            "epoch": progress.step / self.trainer.sampler.steps_per_epoch,
            **self._totals(),
        }

    def _totals(self) -> dict[str, Any]:
        progress = self.progress
        return {
            "tokens": progress.tokens,
            "seconds": progress.seconds,
            "tokens_per_second": progress.tokens / progress.seconds,
            "peak_memory_bytes": progress.peak_memory_bytes,
            "skipped_steps": progress.skipped_steps,
        }

    def _evaluate(self) -> dict[str, Any]:
        trainer, step = self.trainer, self.progress.step
        pieces = evaluation_pieces(self.corpus.val, trainer.sampler.seq_len, trainer.settings.eval_max_tokens)
        report = trainer.fitting(
            lambda: evaluate_loss(
                trainer.model,
                self.tokenizer,
                self.corpus,
                pieces,
                trainer.hardware,
                trainer.micro_batch_tokens,
            )
        )
        validation: dict[str, Any] = {
            "val_loss": report.loss,
            "val_perplexity": report.perplexity,
            "val_bits_per_byte": report.bits_per_byte,
            "domain_loss": report.domain_loss,
        }
        model = trainer.parallel.whole_model()
        if measure := self.measure:
            validation |= processes.on_main(lambda: measure(model))
        best = self.progress.record_validation(validation, validation[self.judged_by])
        shown = (f"{key} {value:.4f}" for key, value in validation.items() if key.startswith("val_"))
        console.say("  ".join([f"step {step}", *shown, "(best)" if best else ""]).rstrip(), "bold")
        if best:
            self._save_model(model, "best")
        if processes.is_main() and (step or self.source):  # random weights have nothing to show
            show_previews(model, self.tokenizer, self.corpus, trainer.settings, self.run, step)
        return validation

    def _check_divergence(self) -> None:
        if self.progress.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise self._diverged(
                f"{self.progress.skipped_in_a_row} steps in a row had a non-finite loss or gradient"
            )

    def _diverged(self, sign: str) -> UserError:
        return UserError(
            f"Training diverged by step {self.progress.step}: {sign}. Whatever was saved before is intact. "
            "Lower lr, or use a higher hardware.precision."
        )

    def _checkpoint(self) -> None:
        if not self.trainer.weights_are_finite():
            raise self._diverged("the weights are not finite")
        # During a run of skipped steps, new checkpoints would only push out the last good one.
        if self.progress.skipped_in_a_row <= 1:
            self.checkpoints.save(self.trainer, self.progress)

    def _save_model(self, model: LanguageModel, name: str) -> None:
        measured = {
            key: self.progress.validation[key] for key in ("val_loss", "val_bits_per_byte", self.judged_by)
        }
        origin = {"run": self.run.folder.name, "source": self.source, "step": self.progress.step, **measured}
        processes.on_main(lambda: save_model(model, self.tokenizer, self.run.folder / name, origin))

    def _finish(self, saved: bool) -> dict[str, Any]:
        progress = self.progress
        loss = progress.validation["val_loss"]
        if progress.train_loss is None or loss is None or not math.isfinite(loss):
            raise self._diverged("the loss is not finite")
        if self.checkpoints.keep and not saved:
            self._checkpoint()
        self._save_model(self.trainer.parallel.whole_model(), "final")
        # From the folder, since a continued run may have lost a step that best/ still holds.
        best = processes.on_main(lambda: read_json(self.run.folder / "best" / "lmexp.json"))
        return {
            "step": progress.step,
            "train_loss": progress.train_loss,
            **progress.validation,
            **{f"best_{key}": best[key] for key in ("val_loss", "val_bits_per_byte", self.judged_by, "step")},
            **self._totals(),
            "parameters": self.trainer.model.num_parameters(),
            "stopped_early": progress.step < self.steps,
            "schedule_changed": bool(self.run.record["earlier_lengths"]),
        }
