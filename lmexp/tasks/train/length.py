"""The length of pretraining under size=scaled, which follows from the model's parameters."""

from lmexp.checks import UserError
from lmexp.data.sampler import Sampler
from lmexp.models.formats.empty import build_empty
from lmexp.models.sources import RandomWeights
from lmexp.tasks.job import Job
from lmexp.tasks.train.data import TrainingData


def scaled_steps(job: Job, data: TrainingData, sampler: Sampler) -> int | None:
    """None for any other size, and for conversations."""
    tokens_per_parameter = (job.config.get("size") or {}).get("tokens_per_parameter")
    if tokens_per_parameter is None or data.corpus.kind != "text":
        return None
    return sampler.steps_for(max(round(tokens_per_parameter * new_model_parameters(job, data)), 1))


def new_model_parameters(job: Job, data: TrainingData) -> int:
    if not isinstance(job.source, RandomWeights):
        raise UserError("size=scaled is for a new model, and this one is pretrained. Drop one of the two.")
    return build_empty(job.source.model_class, {"vocab_size": len(data.tokenizer)}).num_parameters()
