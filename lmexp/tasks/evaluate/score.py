"""`task=score`: how good a chat model's answers to held-out prompts are."""

from dataclasses import dataclass
from typing import Any

from lmexp.checks import Count
from lmexp.evaluation.scoring import load_scorers, score_answers
from lmexp.inference.sampling import Sampling
from lmexp.tasks.job import Job, check_context
from lmexp.tasks.task import Task
from lmexp.tracking.metric import Metric


@dataclass(frozen=True)
class Score(Task):
    samples: Count | None
    max_new_tokens: Count
    temperature: float
    top_p: float
    top_k: int
    system: str | None = None
    repetition_penalty: float | None = None
    min_p: float | None = None

    headline = Metric("rouge_l", higher_is_better=True)
    reads_data = "chat"

    def run(self, job: Job) -> dict[str, Any]:
        sampling = Sampling.of(self.temperature, self.top_p, self.top_k, self.repetition_penalty, self.min_p)
        scorers = load_scorers(job.settings.scorers)
        job.data.expect("chat")
        if self.system is not None:
            job.data.system = self.system
        corpus, engine = job.corpus(), job.engine()
        check_context(engine.model, job.seq_len)
        job.run.start(job.fingerprints(corpus))
        return score_answers(
            engine, corpus, job.run, self.samples, self.max_new_tokens, sampling, job.settings.seed, scorers
        )
