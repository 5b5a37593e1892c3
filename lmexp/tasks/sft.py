"""`task=sft`: predict the assistant's turns of whole conversations."""

from dataclasses import dataclass
from typing import Any, ClassVar

from lmexp.checks import Count
from lmexp.evaluation.scoring import load_scorers, score_answers
from lmexp.inference.engine import InferenceEngine
from lmexp.inference.sampling import Sampling
from lmexp.models.folder import load_model
from lmexp.tasks.train_job import TrainJob
from lmexp.tracking import console
from lmexp.training.objective import NextToken


@dataclass(frozen=True)
class FineTune:
    default_epochs: Count
    max_new_tokens: Count

    script: ClassVar = "train"
    headline: ClassVar = "best_val_loss"

    def __call__(self, job: TrainJob) -> dict[str, Any]:
        settings, hardware = job.settings, job.hardware
        job.data.expect("chat")
        scorers = load_scorers(settings.scorers)
        data = job.prepare()
        if job.source is None:
            console.say(
                "Fine-tuning from random weights. To start from a model, add model=pretrained model.path=…"
            )

        def score() -> dict[str, Any]:
            if not settings.score_samples:
                return {}
            best = load_model(job.run.folder / "best", hardware.device, hardware.inference_dtype)
            engine, greedy = InferenceEngine(best, data.tokenizer), Sampling(temperature=0)
            return score_answers(
                engine,
                data.corpus,
                job.run,
                settings.score_samples,
                self.max_new_tokens,
                greedy,
                settings.seed,
                scorers,
            )

        objective = NextToken(settings.z_loss_weight)
        return job.train(
            data, objective, lambda sampler: self.default_epochs * sampler.steps_per_epoch, conclude=score
        )
