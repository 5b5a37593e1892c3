"""`task=loss`: how well a model predicts held-out data."""

from dataclasses import asdict, dataclass
from typing import Any

from lmexp.data.findings import show_by_domain
from lmexp.data.sampler import evaluation_spans
from lmexp.evaluation.loss import Validation, evaluate_loss
from lmexp.tasks.job import Job, check_context
from lmexp.tasks.task import Task
from lmexp.tracking import console
from lmexp.tracking.metric import Metric


@dataclass(frozen=True)
class Loss(Task):
    headline = Metric("loss", higher_is_better=False)

    def run(self, job: Job) -> dict[str, Any]:
        hardware = job.hardware
        model = job.load_model(hardware.weight_dtype)
        check_context(model, job.seq_len)
        corpus = job.corpus()
        job.run.start(job.fingerprints(corpus))

        spans = evaluation_spans(corpus.val, job.seq_len, job.settings.eval_max_tokens)
        micro_batch_tokens = hardware.micro_batch_tokens(model.embedding.embedding_dim, len(model.blocks))
        report = evaluate_loss(model, Validation(corpus, job.tokenizer, spans, hardware, micro_batch_tokens))

        if len(report.domain_loss) > 1:
            show_by_domain("Loss by domain", "loss", report.domain_loss)
        if len(report.position_loss) > 1:
            console.table("Loss by position", ["after so many tokens", "loss"], report.position_loss.items())
        part = "all" if job.data.val_fraction == 1 and not job.data.has_validation else "the validation split"
        totals = {
            key.replace("_", " "): value
            for key, value in asdict(report).items()
            if not isinstance(value, dict)
        }
        console.facts(f"On {part} of {job.data}, in windows of {job.seq_len} tokens", totals)
        return asdict(report)
