"""What every task that trains a model does: data, model, objective, loop."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lmexp.checks import Interrupted, UserError
from lmexp.components import build, section
from lmexp.data.batch_source import BatchSource
from lmexp.data.examples import show_supervision
from lmexp.data.sampler import Sampler, training_sampler
from lmexp.models.flops import FlopCounter
from lmexp.models.formats.earlier import keep, keep_if_used
from lmexp.models.transforms import Transform
from lmexp.optim.roles import build_optimizer
from lmexp.runtime import processes
from lmexp.tasks.evaluate.benchmark import benchmark_best, note_questions
from lmexp.tasks.job import Job, note_data
from lmexp.tasks.task import Task
from lmexp.tasks.train import summaries
from lmexp.tasks.train.data import TrainingData, prepare_data
from lmexp.tasks.train.length import scaled_steps
from lmexp.tasks.train.model import check_source, starting_model
from lmexp.tracking import console, runs
from lmexp.tracking.comparability import LOSS_UNIT, OWN_ANSWERS
from lmexp.tracking.metric import Metric
from lmexp.training.checkpoints import Checkpoints
from lmexp.training.display import Display
from lmexp.training.loop import Loop
from lmexp.training.memory import check_memory, trained_parameters
from lmexp.training.objectives.base import NextToken, Objective
from lmexp.training.previews import ShowPreviews, show_previews
from lmexp.training.trainer import Trainer, compiling_pays

KEPT_CHECKPOINTS = 2


class TrainingTask(Task):
    """A subclass changes `objective`, `batches`, `transforms` or `default_steps`, or extends `run`.

    Without a `headline` of its own, it is judged by the best value of its objective's metric.
    """

    script = "train"
    needs_model = False
    saves_model = True
    is_quiet_in_sweeps = True

    def objective(self, job: Job, data: TrainingData) -> Objective:
        """The one that `objective=` names, or else the next-token loss."""
        if not job.config.get("objective"):
            return NextToken(job.settings.z_loss_weight)
        objective = build(job.config["objective"], "objective")
        if not isinstance(objective, Objective):
            raise UserError(
                f"objective._target_: {type(objective).__name__} should be a subclass of lmexp.Objective."
            )
        return objective

    def batches(self, job: Job, data: TrainingData, sampler: Sampler) -> BatchSource:
        """What each step trains on. `sampler` draws from the training data, and is the default."""
        return sampler

    def transforms(self, job: Job) -> Sequence[Transform]:
        """Applied in order to the model that the source gives."""
        return ()

    def default_steps(self, sampler: Sampler) -> int:
        """The length of training if no key gives one."""
        return sampler.steps_per_epoch

    def previews(self, job: Job, data: TrainingData, objective: Objective) -> ShowPreviews:
        """What is shown of the model after each validation."""
        return partial(show_previews, job.settings.previews, data.tokenizer, data.corpus, job.run)

    def unused_keys(self, config: dict[str, Any]) -> dict[str, str]:
        # Some keys act only where a file refers to them, as in ${dropout}. The caller sees to that.
        unused = {}
        if config.get("objective"):
            unused["z_loss_weight"] = "objective= replaces the whole loss"
        if config.get("schedule") != "wsd":
            unused["decay_ratio"] = "only schedule=wsd has one"
        if config.get("schedule") == "constant":
            unused["min_lr"] = "schedule=constant never decays"
        if not config.get("score_samples"):
            unused["scorers"] = "score_samples is 0"
        if not config.get("benchmarks"):
            unused["benchmarks_chat"] = "no benchmarks are named"
        if section(config, "model").get("_target_") != "lmexp.Pretrained":
            unused["dropout"] = "the model's settings do not refer to ${dropout}"
        if "_roles_" not in section(config, "optimizer"):
            unused["weight_decay"] = "the optimizer's settings do not refer to ${weight_decay}"
        for name in (config.get("size") or {}).keys() - {"tokens_per_parameter"}:  # that one is read directly
            unused[f"size.{name}"] = f"this model and task do not refer to ${{size.{name}}}"
        return unused

    def all_fingerprints(self, job: Job) -> dict[str, str]:
        return self._fingerprints_with(job, self.training_data(job))

    def check(self, job: Job) -> None:
        check_source(job)
        _check_optimizer(job)
        processes.on_main(lambda: len(job.benchmarks))  # a wrong name or a failed download shows now

    def run(self, job: Job) -> dict[str, Any]:
        return self.train(job, self.training_data(job))

    def report(self, job: Job, result: dict[str, Any]) -> None:
        summaries.show_result(job.run, result, is_chat=job.data.kind == "chat")

    def train(self, job: Job, data: TrainingData) -> dict[str, Any]:
        settings, run, corpus = replace(job.settings, seq_len=job.seq_len), job.run, data.corpus
        if settings.benchmarks_chat and not data.tokenizer.chat_template:
            raise UserError("This run's model will have no chat template. Drop benchmarks_chat.")
        sampler = training_sampler(corpus, corpus.kind, settings.batch_size, job.seq_len, settings.seed)
        steps = settings.steps(sampler, data.tokenizer.token_bytes)
        steps = steps or scaled_steps(job, data, sampler) or self.default_steps(sampler)
        fingerprints = self._fingerprints_with(job, data)
        run.skip_if_finished(fingerprints, steps)

        objective = self.objective(job, data)
        model = starting_model(job, data, self.transforms(job))
        kept = KEPT_CHECKPOINTS if settings.keep_checkpoints is None else settings.keep_checkpoints
        checkpoints = Checkpoints(run, kept, settings, steps)
        saves = math.ceil(steps / settings.steps_between_checkpoints(steps))
        processes.on_main(lambda: checkpoints.check_space(trained_parameters(model), saves))
        memory = check_memory(model, sampler, job.hardware) if job.source.path else None
        if settings.compile == "auto":
            settings = replace(settings, compile=compiling_pays(model, job.hardware, steps))
        flops = FlopCounter.of(model)  # before the trainer moves the model to its device
        batch_source = self.batches(job, data, sampler)
        trainer = Trainer(model, job.optimizer, objective, batch_source, settings, job.hardware)

        best = Metric(f"best_{objective.metric.name}", objective.metric.higher_is_better)
        run.headline = self.headline or best
        run.inputs.measured_on[LOSS_UNIT] = objective.unit
        note_data(job, corpus)
        processes.on_main(lambda: _keep_earlier_models(run.folder))
        run.start(fingerprints, steps)
        summaries.show_start(job, trainer, sampler, corpus, steps, memory)
        if corpus.kind == "chat" and batch_source is sampler:
            show_supervision(corpus, data.tokenizer, count=1)

        objective.prepare(trainer, corpus, steps, run.folder)
        display = Display(self.previews(job, data, objective), starts_trained=job.source.path is not None)
        loop = Loop(
            trainer,
            corpus,
            data.tokenizer,
            run,
            checkpoints,
            display,
            steps,
            sampler.steps_per_epoch,
            flops,
            job.source.path,
        )
        result = run.so_far = loop.train()  # a stop during the last measurements must not cost these numbers
        if settings.benchmarks:
            result = result | processes.on_main(lambda: benchmark_best(job))
        job.after_finish.append(partial(_tidy_up, job, checkpoints, loop.late_signal))
        return result

    def training_data(self, job: Job) -> TrainingData:
        return prepare_data(job)

    def _fingerprints_with(self, job: Job, data: TrainingData) -> dict[str, str]:
        def take() -> dict[str, str]:
            fingerprints = {"source model": job.source.fingerprint} if job.source.fingerprint else {}
            fingerprints |= {
                "data": data.corpus.fingerprint,
                "tokenizer": data.tokenizer.vocabulary_fingerprint,
            }
            if job.settings.benchmarks:
                fingerprints["benchmark"] = note_questions(job.run, job.benchmarks)
            return fingerprints | self.fingerprints(job)

        return processes.on_main(take)


def check_on_policy(job: Job, what: str) -> None:
    """For a task that trains on the model's own answers, which the run then records."""
    if job.hardware.sharded:
        raise UserError(f"{what} samples from a whole model in each process. Use hardware.parallel=ddp.")
    job.run.inputs.measured_on[OWN_ANSWERS] = "yes"
    refuse_keys(job, what, "objective", "z_loss_weight")
    refuse_keys(job, what, "max_tokens", "max_bytes", fix="Give the length as max_steps or epochs")


def refuse_keys(job: Job, what: str, *keys: str, fix: str = "Drop it") -> None:
    for key in keys:
        if job.config.get(key):
            raise UserError(f"{what} does not use {key}. {fix}.")


def warn_of_random_weights(job: Job, method: str) -> None:
    if job.source.path is None:
        console.warn(
            f"{method} starts from random weights. To start from a model, add model=pretrained model.path=…"
        )


def _check_optimizer(job: Job) -> None:
    optimizer = build_optimizer(job.optimizer, torch.nn.Linear(2, 2, bias=False))
    if job.config["optimizer"].get("lr", job.settings.lr) != job.settings.lr:
        raise UserError("optimizer.lr would be ignored, since the schedule follows lr. Set lr instead.")
    if job.hardware.precision == "pure_bf16" and not getattr(optimizer, "rounds_stochastically", False):
        raise UserError(
            f"With hardware.precision=pure_bf16, {type(optimizer).__name__}'s small updates would be "
            "rounded away. Use optimizer=luminav, or hardware.precision=bf16."
        )


def _keep_earlier_models(run: Path) -> None:
    """A finished run's models may be the base of an adapter anywhere, so an extension always keeps them."""
    is_finished = runs.read_result(run).get("status") == "finished"
    for name in "best", "final":
        if is_finished:
            keep(run / name)
        else:
            keep_if_used(run / name)


def _tidy_up(job: Job, checkpoints: Checkpoints, late_signal: int) -> None:
    """A sweep's finished job keeps no checkpoint by default, and passes on a request to stop."""
    keeps_none = job.run.record["sweep"] and job.settings.keep_checkpoints is None
    if processes.is_main():
        checkpoints.prune(0 if keeps_none else checkpoints.keep)
    if late_signal and job.run.launch.sweep:
        raise Interrupted(late_signal)
