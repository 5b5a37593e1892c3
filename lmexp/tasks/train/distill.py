"""`task=distill`: train a draft to predict what a frozen target does."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from lmexp.checks import Count, Share, UserError
from lmexp.data.batch_source import BatchSource
from lmexp.data.sampler import Sampler
from lmexp.data.tokens import TokenData
from lmexp.inference.drafts import check_tokenizers
from lmexp.models.base import LanguageModel
from lmexp.models.formats.earlier import mark_as_used
from lmexp.models.formats.folder import is_quantized, load_model, load_tokenizer, read_config
from lmexp.models.sources import Pretrained, model_factory
from lmexp.models.transforms import Transform, chosen_layers, keep_layers
from lmexp.tasks.job import Job, check_context
from lmexp.tasks.train.base import TrainingTask, check_on_policy, refuse_keys
from lmexp.tasks.train.data import TrainingData, prepare_data
from lmexp.tracking import console
from lmexp.tracking.commands import command
from lmexp.training.objectives.base import Objective
from lmexp.training.objectives.distillation import Distillation
from lmexp.training.objectives.on_policy import OwnAnswers, ReverseKl
from lmexp.training.rollouts import Answerer, held_out_prompts

FINE_TUNING_LR = 1e-4  # as in conf/model/pretrained.yaml


@dataclass(frozen=True)
class Distill(TrainingTask):
    target: str | None
    target_layers: int | list[int] | None
    label_weight: Share
    default_tokens: Count | None  # null under size=scaled
    default_epochs: Count
    on_policy: bool = False
    max_new_tokens: Count = 128
    eval_prompts: Count = 64

    location_keys = ("target",)
    measuring_keys = ("max_new_tokens", "eval_prompts")

    @cached_property
    def teacher(self) -> Pretrained:
        if not self.target:
            raise UserError("task=distill needs task.target=<a model folder, a run, a sweep or a Hub id>.")
        return Pretrained(self.target)

    def settle(self, config: dict[str, Any], unset: Collection[str]) -> dict[str, Any]:
        """A draft that is cut from its target is the target's model, with weights that the size's rate would wreck."""
        if self.target_layers is None:
            return {}
        if "model" not in unset:
            self._check_chosen_model(config["model"])
        changes: dict[str, Any] = {"model": {"_target_": "lmexp.Pretrained", "path": self.teacher.path}}
        return changes | ({"lr": FINE_TUNING_LR} if "lr" in unset else {})

    def check(self, job: Job) -> None:
        tokenizer = job.tokenizer_of(self.teacher)
        if job.tokenizer_settings.path:
            raise UserError("A draft takes its target's tokenizer. Drop tokenizer.path.")
        refuse_keys(job, "task=distill", "objective")
        refuse_keys(job, "task=distill", "score_samples", fix="For a draft, use evaluate.py task=score")
        if job.data.kind == "chat" and not tokenizer.chat_template:
            raise UserError(
                f"{job.data} is chat data, but the target has no chat template. "
                "Distil on text, or fine-tune the target with task=sft first."
            )
        if self.on_policy:
            self._check_on_policy(job)
        if self.target_layers is not None:
            self._check_cut(job, self.target_layers)
        super().check(job)
        if isinstance(job.source, Pretrained) and (job.source.folder / "tokenizer.json").exists():
            check_tokenizers(tokenizer, load_tokenizer(job.source.folder), str(job.source.path))

    def objective(self, job: Job, data: TrainingData) -> Objective:
        target = load_model(self.teacher.folder, job.hardware.device, job.hardware.inference_dtype)
        check_context(target, job.seq_len, "target")
        mark_as_used(self.teacher.folder)
        ids = len(data.base_tokenizer)
        if not self.on_policy:
            return Distillation(target, ids, self.label_weight, job.settings.z_loss_weight)
        held_out = held_out_prompts(data.corpus, job.seq_len, self.eval_prompts)
        return ReverseKl(target, ids, Answerer(data.tokenizer, self.max_new_tokens, job.seq_len), held_out)

    def batches(self, job: Job, data: TrainingData, sampler: Sampler) -> BatchSource:
        if self.on_policy:
            return OwnAnswers(sampler, Answerer(data.tokenizer, self.max_new_tokens, job.seq_len))
        return sampler

    def unused_keys(self, config: dict[str, Any]) -> dict[str, str]:
        keys = () if self.on_policy else ("task.max_new_tokens", "task.eval_prompts")
        return super().unused_keys(config) | dict.fromkeys(keys, "task.on_policy is false")

    def transforms(self, job: Job) -> Sequence[Transform]:
        if self.target_layers is None:
            return []
        return [partial(_cut_draft, wanted=self.target_layers, dropout=job.settings.dropout)]

    def default_steps(self, sampler: Sampler) -> int:
        if sampler.is_stream:
            return sampler.steps_for(self.default_tokens or sampler.tokens_per_epoch)
        return self.default_epochs * sampler.steps_per_epoch

    def fingerprints(self, job: Job) -> dict[str, str]:
        return {"target model": self.teacher.fingerprint}

    def training_data(self, job: Job) -> TrainingData:
        return prepare_data(job, load_tokenizer(self.teacher.folder))

    def report(self, job: Job, result: dict[str, Any]) -> None:
        super().report(job, result)
        if not job.run.launch.sweep:
            overrides = {"task": "draft", "model.path": str(self.target), "task.draft": job.run.path}
            console.say(
                f"Then see whether it pays: {command('evaluate', overrides, job.run.inputs.plugins())}"
            )

    def _check_on_policy(self, job: Job) -> None:
        check_on_policy(job, "task.on_policy")
        if self.label_weight:
            raise UserError(
                "With task.on_policy the student's own tokens are no labels. Drop task.label_weight."
            )
        # A token store has its prompts already, each before an answer.
        if job.data.kind == "chat" and not isinstance(job.data, TokenData):
            job.data.use_prompts(with_columns=False)

    def _check_cut(self, job: Job, wanted: int | list[int]) -> None:
        if job.settings.init_weights:
            raise UserError("The draft can start from task.target_layers or from init_weights. Drop one.")
        if is_quantized(self.teacher.folder):
            raise UserError("task.target_layers: quantized layers cannot be trained. Use the float target.")
        _, arguments = read_config(self.teacher.folder)
        if "num_layers" not in arguments:
            raise UserError(
                f"task.target_layers cannot cut {self.target}, whose class has no num_layers argument. "
                "Drop it, and describe the draft with model= and size=."
            )
        chosen_layers(wanted, arguments["num_layers"])

    def _check_chosen_model(self, node: dict[str, Any]) -> None:
        chosen = model_factory(node).func
        target_class = read_config(self.teacher.folder)[0]
        if chosen is Pretrained:
            raise UserError(
                f"The draft can start from task.target_layers or from {node.get('path')}. Drop one."
            )
        if chosen is not target_class:
            raise UserError(
                f"With task.target_layers the draft is cut from its target, a {target_class.__name__}, so it cannot "
                f"be a {chosen.__name__}. Drop model= and its settings, or task.target_layers."
            )
        console.warn(
            "With task.target_layers the draft has its target's sizes. The settings of model= are not used."
        )


def _cut_draft(target: LanguageModel, wanted: int | list[int], dropout: float) -> LanguageModel:
    layers = chosen_layers(wanted, len(target.blocks))
    console.say(f"The draft starts as layers {layers} of the target's {len(target.blocks)}.")
    return keep_layers(target, layers, dropout)
