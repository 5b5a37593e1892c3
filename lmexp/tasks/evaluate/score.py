"""`task=score`: how good a chat model's answers to held-out prompts are."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmexp.checks import Count
from lmexp.data.examples import held_out_examples
from lmexp.evaluation.baseline import as_baseline
from lmexp.evaluation.held_out_rows import rows_of
from lmexp.evaluation.scorers import load_scorers
from lmexp.evaluation.scoring import Scoring
from lmexp.inference.grammars import read_schema
from lmexp.inference.sampling import Sampling
from lmexp.models.sources import Pretrained
from lmexp.tasks.job import Job, check_context
from lmexp.tasks.task import Task
from lmexp.tracking.commands import short_path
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
    baseline: str | None = None
    schema: str | None = None

    headline = Metric("rouge_l", higher_is_better=True)
    reads_data = "chat"
    location_keys = ("baseline",)
    file_keys = ("schema",)
    measuring_keys = ("samples",)

    def run(self, job: Job) -> dict[str, Any]:
        sampling = Sampling.of(self.temperature, self.top_p, self.top_k, self.repetition_penalty, self.min_p)
        scorers = load_scorers(job.settings.scorers)
        schema = read_schema(self.schema)
        job.data.expect("chat")
        if self.system is not None:
            job.data.system = self.system
        corpus, engine = job.corpus(), job.engine()
        check_context(engine.model, job.seq_len)
        examples = list(itertools.islice(held_out_examples(corpus), self.samples))
        rows = rows_of(examples, job.data, job.tokenizer)
        baseline, fingerprints = None, job.fingerprints(corpus)
        if self.baseline:
            other = Pretrained(self.baseline)
            baseline = as_baseline(
                short_path(Path(self.baseline)), job.engine_of(other), examples, rows, job.tokenizer
            )
            fingerprints["baseline"] = other.fingerprint
        job.run.start(fingerprints)
        scoring = Scoring(self.max_new_tokens, sampling, job.settings.seed, scorers, schema)
        return scoring.run(engine, examples, rows, job.run, baseline)
