"""The one training loop. It decides when to step, validate, save and stop; the trainer knows how."""

import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

from lmexp.checks import Diverged, Interrupted, RewardFailed, UserError
from lmexp.data.store.corpus import Corpus
from lmexp.data.tokenizer import Tokenizer
from lmexp.models.base import LanguageModel
from lmexp.models.flops import FlopCounter
from lmexp.models.formats.earlier import keep_if_used
from lmexp.models.formats.folder import write_model
from lmexp.runtime import processes
from lmexp.runtime.files import read_json
from lmexp.runtime.hardware import DTYPES
from lmexp.runtime.signals import handled_by
from lmexp.tracking import runs
from lmexp.tracking.run import Run
from lmexp.training.checkpoints import Checkpoints
from lmexp.training.diagnostics import Diagnostics
from lmexp.training.display import Display
from lmexp.training.memory import non_embedding_parameters, trained_parameters
from lmexp.training.progress import Progress
from lmexp.training.stop_requests import StopRequests
from lmexp.training.trainer import Trainer
from lmexp.training.warning_signs import UnusedParameters, check_for_gain, check_for_spike

MAX_SKIPPED_IN_A_ROW = 20  # enough for fp16's loss scale to fall from 2¹⁶ to below 1


@dataclass
class Loop:
    trainer: Trainer
    corpus: Corpus
    tokenizer: Tokenizer
    run: Run
    checkpoints: Checkpoints
    display: Display
    steps: int
    steps_per_epoch: int
    count_flops: FlopCounter
    source_path: str | None  # the model that training started from
    progress: Progress = field(default_factory=Progress)
    late_signal: int = 0  # a request to stop that came while the last step was being saved

    def train(self) -> dict[str, Any]:
        """Train, or continue, to the last step. Gives the keys of result.json."""
        self._unused = UnusedParameters(self.trainer.model)
        restored = self.checkpoints.restore(self.trainer)
        self.progress = progress = restored or Progress()
        restored_step = progress.step if restored else -1
        if progress.unvalidated_row:
            restored_step -= 1  # that step is not complete, in the metrics or in its checkpoint
        self.run.rewind(restored_step)

        stop_requests = StopRequests()
        with handled_by(stop_requests), self.display.progress_bar(self.steps, progress.step):
            if not restored:
                progress.unvalidated_row = {"step": 0, "tokens": 0, "seconds": 0.0}
            try:
                self._log_with_validation()
                self._advance_to_the_end(stop_requests)
            except RewardFailed:
                if progress.step:
                    self._checkpoint()
                raise
            result = self._finish(has_checkpoint=progress.step == restored_step)
            self.late_signal = stop_requests.received()
            return result

    def _advance_to_the_end(self, stop_requests: StopRequests) -> None:
        progress, save_interval = self.progress, self.trainer.settings.steps_between_checkpoints(self.steps)
        while not self._done():
            self._advance()
            signal = stop_requests.received()
            is_due = progress.step % save_interval == 0 or progress.step == self.checkpoints.branch_step
            if signal:
                self._checkpoint()
                raise Interrupted(signal)
            # During a run of skipped steps, new checkpoints would only push out the last good one.
            if is_due and not self._done() and progress.skipped_in_a_row <= 1:
                self._checkpoint()

    def _done(self) -> bool:
        patience = self.trainer.settings.early_stopping_patience or math.inf
        return self.progress.step >= self.steps or self.progress.evaluations_since_best >= patience

    def _advance(self) -> None:
        """One step, and the validation and the row of metrics that are due after it."""
        settings, progress = self.trainer.settings, self.progress
        step = progress.step + 1
        validating = step % settings.steps_between_evaluations(self.steps) == 0 or step == self.steps
        logging = validating or step % settings.log_interval == 0 or step == 1
        metrics = self._step(step, is_diagnosed=logging and bool(settings.diagnostics))
        if progress.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise self._diverged(
                f"{progress.skipped_in_a_row} steps in a row had a non-finite loss or gradient"
            )
        if self.trainer.objective.has_steady_loss and not metrics["skipped"]:
            check_for_spike(progress, metrics["train_loss"])

        row = self._row(metrics) if logging or metrics["skipped"] else None
        self.display.stepped(step, row)
        if validating:
            progress.unvalidated_row = row
            self._log_with_validation()
        elif row:
            self.run.log(row)

        metric = self.trainer.objective.metric
        best = None if progress.best_loss is None else metric.value_of(progress.best_loss)
        self.run.so_far = {"step": step, "tokens": progress.tokens, f"best_{metric.name}": best}

    def _log_with_validation(self) -> None:
        """The row waits in `progress`, so that a run whose validation fails can be saved and go on from here."""
        if row := self.progress.unvalidated_row:
            self.run.log(row | self._validate())
            self.progress.unvalidated_row = None

    def _step(self, step: int, is_diagnosed: bool) -> dict[str, Any]:
        trainer = self.trainer
        diagnostics = Diagnostics(trainer.model, trainer.hardware) if is_diagnosed else None

        def on_gradients() -> None:
            self._unused.see_gradients()
            if diagnostics:
                diagnostics.see_gradients()

        trainer.on_gradients = on_gradients
        started = time.perf_counter()
        metrics = trainer.step(step, trainer.settings.learning_rate(step, self.steps))
        seconds = time.perf_counter() - started
        assert trainer.feed.current
        batch = trainer.feed.current.whole
        # An id beyond the tokenizer's, which a model may write for a batch source, stands for no text.
        tokens = batch.tokens.numpy()
        text_bytes = int(self.tokenizer.token_bytes[tokens[tokens < len(self.tokenizer)]].sum())
        self.progress.record_step(metrics, text_bytes, self.count_flops(batch), seconds)
        self.progress.source_metrics = trainer.feed.current.source_metrics
        if diagnostics and batch.lengths:
            metrics["layers"] = diagnostics.measure(batch)
        return metrics | self.progress.source_metrics

    def _totals(self) -> dict[str, Any]:
        totals = self.progress.totals()
        if peak := self.trainer.hardware.peak_flops:
            totals["mfu"] = totals["flops"] / totals["seconds"] / (peak * processes.count())
        return totals

    def _row(self, metrics: dict[str, Any]) -> dict[str, Any]:
        progress = self.progress
        peak = self.trainer.hardware.peak_memory_bytes()
        progress.peak_memory_bytes = max(progress.peak_memory_bytes, peak)
        return {
            "step": progress.step,
            **{key: value for key, value in metrics.items() if key not in ("skipped", "step_tokens")},
            "epoch": progress.step / self.steps_per_epoch,
            **self._totals(),
        }

    def _validate(self) -> dict[str, Any]:
        objective = self.trainer.objective
        validation = self.trainer.validate(self.corpus, self.tokenizer, self.progress.step)
        if objective.metric.name not in validation:
            raise UserError(
                f"{type(objective).__name__}.metric is {objective.metric.name}, but its validation gives only "
                f"{', '.join(validation)}. Give that number from measure()."
            )
        cost = objective.metric.cost(validation[objective.metric.name])
        is_best = self.progress.record_validation(validation, cost)
        model = self.trainer.parallel.whole_model()
        if is_best:
            self._save_model(model, "best")
        self.trainer.hardware.alone(
            lambda: self.display.validated(self.progress.step, validation, is_best, model)
        )
        return validation

    def _diverged(self, sign: str) -> Diverged:
        return Diverged(
            f"Training diverged by step {self.progress.step}: {sign}. Whatever was saved before is intact. "
            "Lower lr, or use a higher hardware.precision."
        )

    def _checkpoint(self) -> None:
        if not self.trainer.weights_are_finite():
            raise self._diverged("the weights are not finite")
        self.checkpoints.save(self.trainer, self.progress)

    def _kept_keys(self) -> list[str]:
        """The validation numbers that a saved model records."""
        wanted = "val_loss", "val_bits_per_byte", self.trainer.objective.metric.name
        return [key for key in wanted if key in self.progress.validation]

    def _save_model(self, model: LanguageModel, name: str) -> None:
        origin = {
            "run": self.run.folder.name,
            "source": self.source_path,
            "step": self.progress.step,
            **{key: self.progress.validation[key] for key in self._kept_keys()},
            "metric": asdict(self.trainer.objective.metric),
            "loss_per": self.trainer.objective.unit,
        }
        dtype = DTYPES.get(self.trainer.settings.save_dtype or "", model.source_dtype)
        processes.on_main(lambda: keep_if_used(self.run.folder / name))
        self.trainer.hardware.alone(
            lambda: write_model(model, self.tokenizer, self.run.folder / name, origin, dtype)
        )

    def _finish(self, has_checkpoint: bool) -> dict[str, Any]:
        progress, folder = self.progress, self.run.folder
        losses = [progress.train_loss, *(progress.validation[key] for key in self._kept_keys())]
        if not all(loss is not None and math.isfinite(loss) for loss in losses):
            raise self._diverged("the loss is not finite")
        self._unused.report()
        check_for_gain(progress, self.trainer.objective.metric)
        if self.checkpoints.keep and not has_checkpoint:
            self._checkpoint()
        self._save_model(self.trainer.parallel.whole_model(), "final")
        processes.on_main(lambda: runs.share_equal_files(folder))
        # From the folder, since a continued run may have lost a step that best/ still holds.
        best = processes.on_main(lambda: read_json(folder / "best" / "lmexp.json"))
        return {
            "step": progress.step,
            "train_loss": progress.train_loss,
            **progress.source_metrics,
            **progress.validation,
            **{f"best_{key}": best[key] for key in (*self._kept_keys(), "step")},
            **self._totals(),
            "loss_spikes": progress.loss_spikes,
            "parameters": self.trainer.model.num_parameters(),
            "non_embedding_parameters": non_embedding_parameters(self.trainer.model),
            "trained_parameters": trained_parameters(self.trainer.model),
            "stopped_early": progress.step < self.steps,
            "schedule_changed": bool(self.run.record["earlier_lengths"])
            and not self.checkpoints.is_extensible,
        }
