"""The model that a training job starts from: its source's, with a row for each token, and with any adapter."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lmexp.checks import UserError
from lmexp.models.adapters.lora import Lora, train_token_rows
from lmexp.models.adapters.merge import merge
from lmexp.models.base import LanguageModel
from lmexp.models.formats.earlier import mark_as_used
from lmexp.models.formats.folder import describe_base, is_quantized
from lmexp.models.formats.peft import read_adapter_config
from lmexp.models.sources import Pretrained
from lmexp.models.transforms import Transform, grow_embeddings, revive_markers
from lmexp.tasks.job import Job
from lmexp.tasks.train.data import TrainingData
from lmexp.tracking import console, runs


def check_source(job: Job) -> None:
    source = job.source
    if isinstance(source, Pretrained) and (job.tokenizer_settings.path or job.settings.init_weights):
        raise UserError(
            "model=pretrained brings its own tokenizer and weights. Drop tokenizer.path and init_weights."
        )
    if not job.adapter:
        source.check_trainable()
    elif not isinstance(source, Pretrained):
        raise UserError("An adapter needs a saved model as its base. Add model=pretrained model.path=…")
    elif is_quantized(source.folder) and job.hardware.sharded:
        raise UserError("A quantized base cannot be sharded. Set hardware.parallel=ddp.")


def starting_model(job: Job, data: TrainingData, transforms: Sequence[Transform]) -> LanguageModel:
    settings, source = job.settings, job.source
    model = source.build(len(data.tokenizer), job.seq_len, settings.dropout, settings.seed)
    if isinstance(source, Pretrained):
        mark_as_used(source.folder)
    if source.path and len(data.base_tokenizer) > model.vocab_size:
        raise UserError(
            f"The tokenizer has {len(data.base_tokenizer):,} ids, but {source.path} has embeddings for "
            f"{model.vocab_size:,}. Use the tokenizer that the weights were trained with."
        )
    start_rows = partial(_start_rows, data=data, seed=settings.seed)
    if job.adapter:
        if transforms:
            raise UserError(
                "This task changes the model's layers, so an adapter would not fit its base. Drop adapter=."
            )
        base = model.adapter_base or describe_base(str(source.path), job.model.folder)
        model = _adapter_of_run(job, job.adapter, model).attach(model, base, settings.seed)
        return train_token_rows(model, start_rows, data.base_tokenizer, data.tokenizer)

    if model.adapter_base:
        console.note(
            "The adapter is merged into its base, and all weights train. With adapter=lora, it alone would."
        )
        model = merge(model)
    if source.path:
        model = start_rows(model)
    for transform in transforms:
        model = transform(model)
    return model


def _adapter_of_run(job: Job, adapter: Lora, model: LanguageModel) -> Lora:
    """A run continues with the layers that it began with. Earlier releases adapted some that PEFT cannot."""
    best = job.run.folder / "best"
    is_continued = runs.checkpoints(job.run.folder) and runs.is_adapter(best)
    if is_continued and model.architecture.special_layers(model).not_in_peft:
        return replace(adapter, targets=read_adapter_config(best)["target_modules"])
    return adapter


def _start_rows(model: LanguageModel, data: TrainingData, seed: int) -> LanguageModel:
    if data.corpus.kind == "chat" and data.tokenizer.chat_template:
        model = revive_markers(model, data.base_tokenizer, data.tokenizer, seed)
    return grow_embeddings(model, data.base_tokenizer, data.tokenizer, seed)
