"""`task=loss`: how well a model predicts held-out data."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from lmexp.data.sampler import evaluation_pieces
from lmexp.evaluation.loss import evaluate_loss
from lmexp.tasks.model_job import ModelJob, check_context
from lmexp.tracking import console


@dataclass(frozen=True)
class Loss:
    script: ClassVar = "evaluate"
    reads_data: ClassVar = "any"
    headline: ClassVar = "loss"

    def __call__(self, job: ModelJob) -> dict[str, Any]:
        hardware, model = job.hardware, job.load_model(job.hardware.weight_dtype)
        check_context(model, job.seq_len)
        corpus = job.corpus()
        job.run.start(job.fingerprints(corpus))

        pieces = evaluation_pieces(corpus.val, job.seq_len, job.settings.eval_max_tokens)
        micro_batch_tokens = hardware.micro_batch_tokens(model.embedding.embedding_dim, len(model.blocks))
        report = evaluate_loss(model, job.tokenizer, corpus, pieces, hardware, micro_batch_tokens)

        if len(report.domain_loss) > 1:
            console.table("Loss by domain", ["domain", "loss"], report.domain_loss.items())
        part = "all" if job.data.val_fraction == 1 and not job.data.has_validation else "the validation split"
        totals = {
            key.replace("_", " "): value for key, value in asdict(report).items() if key != "domain_loss"
        }
        console.facts(f"On {part} of {job.data}, in windows of {job.seq_len} tokens", totals)
        return job.run.finish(asdict(report))
