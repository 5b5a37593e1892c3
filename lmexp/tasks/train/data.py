"""A training job's tokenizer and token store."""

from dataclasses import dataclass

from lmexp.checks import UserError
from lmexp.data.chat.template import CHAT_TOKENS
from lmexp.data.findings import show_findings
from lmexp.data.store.corpus import Corpus, why_empty
from lmexp.data.tokenizer import Tokenizer
from lmexp.data.tokens import TokenData
from lmexp.models.formats.folder import load_tokenizer
from lmexp.runtime import processes
from lmexp.tasks.job import Job
from lmexp.tracking import console


@dataclass(frozen=True)
class TrainingData:
    corpus: Corpus
    tokenizer: Tokenizer
    base_tokenizer: Tokenizer  # before chat tokens were added


def prepare_data(
    job: Job, base_tokenizer: Tokenizer | None = None, adds_template: bool = True
) -> TrainingData:
    """The first process builds the token store. The others then find it in the cache."""
    prepared: list[TrainingData] = []  # not on_main's value, which would be sent to every process
    processes.on_main(lambda: prepared.append(_prepare(job, base_tokenizer, adds_template)))
    return prepared[0] if prepared else _prepare(job, base_tokenizer, adds_template)


def _prepare(job: Job, base_tokenizer: Tokenizer | None, adds_template: bool) -> TrainingData:
    base_tokenizer = base_tokenizer or job.source.own_tokenizer() or _new_tokenizer(job)
    tokenizer = job.tokenizer_settings.apply(
        base_tokenizer, needs_template=adds_template and job.data.kind == "chat"
    )
    corpus = job.data.prepare(tokenizer, job.seq_len)
    if not len(corpus.train) or not len(corpus.val):
        raise UserError(why_empty(corpus, str(job.data)))
    if processes.is_main():
        show_findings(job.data, corpus)
    return TrainingData(corpus, tokenizer, base_tokenizer)


def _new_tokenizer(job: Job) -> Tokenizer:
    """For a model that brings none."""
    settings = job.tokenizer_settings
    if settings.path:
        return load_tokenizer(settings.path)
    if job.settings.init_weights and not isinstance(job.data, TokenData):
        console.warn(
            "init_weights brings no tokenizer, so one is trained on this data. "
            "Unless the weights were trained with that very one, give tokenizer.path."
        )
    reserved = len(CHAT_TOKENS) if job.data.kind == "chat" else 0
    return job.data.tokenizer(settings.vocab_size - reserved)
