"""`task=distill`: train a draft to predict what a frozen target does."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from lmexp.checks import Count, Share, UserError
from lmexp.data.batch import Batch
from lmexp.data.sampler import Sampler, evaluation_pieces, pack
from lmexp.data.tokenizer import Tokenizer
from lmexp.inference.drafts import check_tokenizers
from lmexp.models.base import LanguageModel
from lmexp.models.folder import load_model, load_tokenizer
from lmexp.models.pretrained import Pretrained
from lmexp.runtime import processes
from lmexp.runtime.files import read_json
from lmexp.tasks.model_job import check_context
from lmexp.tasks.train_job import Prepared, TrainJob
from lmexp.tracking import console
from lmexp.tracking.commands import command
from lmexp.training.distillation import Distillation, chosen_layers, with_layers


@dataclass(frozen=True)
class Distill:
    target: str | None
    target_layers: int | list[int] | None
    label_weight: Share
    default_tokens: Count
    default_epochs: Count

    script: ClassVar = "train"
    headline: ClassVar = "best_val_kl"

    def __call__(self, job: TrainJob) -> dict[str, Any]:
        if not self.target:
            raise UserError("task=distill needs task.target=<a model folder, a run, a sweep or a Hub id>.")
        settings, hardware, source = job.settings, job.hardware, Pretrained(self.target)
        tokenizer = load_tokenizer(source.folder)
        self._check(job, source, tokenizer)
        target, layers = load_model(source.folder, hardware.device, hardware.inference_dtype), None
        if self.target_layers is not None:
            job, layers = replace(job, model=source), chosen_layers(self.target_layers, len(target.blocks))
            console.say(f"The draft starts as layers {layers} of the target's {len(target.blocks)}.")
        data = job.prepare(tokenizer)
        check_context(target, data.seq_len, "target")
        objective = Distillation(target, len(tokenizer), self.label_weight, settings.z_loss_weight)

        def build_model(data: Prepared) -> LanguageModel:
            model = job.build_model(data)
            return with_layers(model, layers, settings.dropout) if layers else model

        def default_steps(sampler: Sampler) -> int:
            chat = data.corpus.kind == "chat"
            return (
                self.default_epochs * sampler.steps_per_epoch
                if chat
                else sampler.steps_for(self.default_tokens)
            )

        def measure(draft: LanguageModel) -> dict[str, float]:
            pieces = evaluation_pieces(data.corpus.val, data.seq_len, settings.eval_max_tokens)
            tokens = hardware.micro_batch_tokens(target.embedding.embedding_dim, len(target.blocks))
            with hardware.autocast():
                return objective.measure(
                    draft, (Batch.from_pieces(data.corpus.val, p) for p in pack(pieces, tokens))
                )

        fingerprints = {"target model": processes.on_main(lambda: source.fingerprint)}
        result = job.train(
            data,
            objective,
            default_steps,
            build_model=build_model,
            fingerprints=fingerprints,
            measure=measure,
            judged_by="val_kl",
        )
        if not job.run.launch.sweep:
            overrides = {"task": "draft", "model.path": self.target, "task.draft": job.run.path}
            console.say(f"Then see whether it pays: {command('evaluate', overrides)}")
        return result

    def _check(self, job: TrainJob, target: Pretrained, tokenizer: Tokenizer) -> None:
        if job.tokenizer.path:
            raise UserError("A draft takes its target's tokenizer. Drop tokenizer.path.")
        if job.settings.score_samples:
            raise UserError(
                "score_samples works with task=sft only. For a draft, use evaluate.py task=score."
            )
        if job.data.kind == "chat" and not tokenizer.chat_template:
            raise UserError(
                f"{job.data} is chat data, but the target has no chat template. "
                "Distil on text, or fine-tune the target with task=sft first."
            )
        if self.target_layers is not None:
            if job.source:
                raise UserError(
                    f"The draft can start from task.target_layers or from {job.source}. Drop one."
                )
            if "quantization_config" in read_json(target.folder / "config.json"):
                raise UserError(
                    "task.target_layers: quantized layers cannot be trained. Use the float target."
                )
        elif isinstance(job.model, Pretrained) and (job.model.folder / "tokenizer.json").exists():
            check_tokenizers(tokenizer, load_tokenizer(job.model.folder), str(job.model.path))
