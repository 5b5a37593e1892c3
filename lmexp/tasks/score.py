"""`task=score`: how good a chat model's answers to held-out prompts are."""

from dataclasses import dataclass
from typing import Any, ClassVar

from lmexp.checks import Count
from lmexp.evaluation.scoring import load_scorers, score_answers
from lmexp.inference.sampling import Sampling
from lmexp.tasks.model_job import ModelJob, check_context


@dataclass(frozen=True)
class Score:
    samples: Count | None
    max_new_tokens: Count
    temperature: float
    top_p: float
    top_k: int

    script: ClassVar = "evaluate"
    reads_data: ClassVar = "chat"
    headline: ClassVar = "rouge_l"

    def __call__(self, job: ModelJob) -> dict[str, Any]:
        sampling, scorers = (
            Sampling(self.temperature, self.top_p, self.top_k),
            load_scorers(job.settings.scorers),
        )
        job.data.expect("chat")
        corpus, engine = job.corpus(), job.engine()
        check_context(engine.model, job.seq_len)
        job.run.start(job.fingerprints(corpus))
        scores = score_answers(
            engine, corpus, job.run, self.samples, self.max_new_tokens, sampling, job.settings.seed, scorers
        )
        return job.run.finish(scores)
