"""Measuring the models of finished runs on one text, where their own numbers cannot be compared."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from lmexp.checks import UserError
from lmexp.comparison.saved_runs import SavedRun
from lmexp.data.mixture import build_data
from lmexp.data.sampler import evaluation_spans
from lmexp.data.source import DataSource
from lmexp.data.store.cache import cached
from lmexp.data.store.corpus import Corpus, why_empty
from lmexp.evaluation.loss import Validation, evaluate_loss
from lmexp.models.formats.folder import load_model, load_tokenizer
from lmexp.models.sources import Pretrained
from lmexp.runtime.files import digest, read_json, write_json
from lmexp.runtime.hardware import Hardware
from lmexp.tasks.history import saved_data
from lmexp.tracking import console, runs
from lmexp.tracking.commands import short_path
from lmexp.tracking.comparability import HELD_OUT_SAMPLE, MEASURED_AGAIN, tokenizers_differ

MOST_BYTES = 1 << 20  # of a larger validation split, every second, fourth, … document is taken
PER_BYTE = "best_val_bits_per_byte"


def on_one_file(found: Sequence[SavedRun], data: DataSource, hardware: Hardware) -> list[SavedRun]:
    """Each run with the `loss` and the `bits_per_byte` of its model on all of `data`."""
    measured = []
    for run in console.track(found, "Measuring", len(found)):
        if run.problem or not runs.model_of(run.folder):
            measured.append(replace(run, problem=run.problem or "it saved no model to measure"))
            continue
        corpus = _corpus(run, data)
        numbers = _measure(run, corpus, 1, hardware)
        measured.append(_with_numbers(run, numbers))
    return measured


def on_common_sample(
    found: Sequence[SavedRun], metric: str | None, hardware: Hardware | None = None
) -> list[SavedRun]:
    """Across tokenizers, eval_max_tokens cuts different text. Such runs get their bits per byte measured again.

    Runs that need no mending, or whose data is gone, come back as they are.
    """
    trained = [run for run in found if not run.problem and PER_BYTE in run.numbers]
    cut = [run for run in trained if run.config.get("eval_max_tokens")]
    is_sampled = any(run.inputs.measured_on.get(HELD_OUT_SAMPLE) != "all" for run in cut)
    if (
        metric not in (None, PER_BYTE)
        or not is_sampled
        or not tokenizers_differ([run.inputs for run in trained])
    ):
        return list(found)
    try:
        corpora = {run: _own_corpus(run) for run in trained}
        if len({corpus.held_out_fingerprint for corpus in corpora.values()}) > 1:
            return list(found)
        stride = _stride(trained[0], list(corpora.values()))
        mended = {}
        for run, corpus in corpora.items():
            numbers = _measure(run, corpus, stride, hardware or Hardware())
            mended[run] = _with_numbers(run, {PER_BYTE: numbers["bits_per_byte"]})
    except (UserError, OSError) as error:
        console.warn(
            f"The runs have different tokenizers, and could not be measured again on one text: {error}"
        )
        return list(found)
    return [mended.get(run, run) for run in found]


@lru_cache(maxsize=256)  # a contest asks again after each round
def _own_corpus(run: SavedRun) -> Corpus:
    data = build_data(saved_data(run.config))
    if run.inputs.data_source not in (None, data.fingerprint):
        raise UserError(f"the data of {short_path(run.folder)} has changed since.")
    return _corpus(run, data)


def _corpus(run: SavedRun, data: DataSource) -> Corpus:
    tokenizer = load_tokenizer(run.folder)
    if data.kind == "chat" and not tokenizer.chat_template:
        raise UserError(
            f"{data} is chat data, but {short_path(run.folder)} has no chat template. Give a text."
        )
    corpus = data.prepare(tokenizer, _seq_len(run))
    if not len(corpus.val):
        raise UserError(why_empty(corpus, str(data)))
    return corpus


def _seq_len(run: SavedRun) -> int:
    return run.config.get("seq_len") or Pretrained(str(run.folder)).default_seq_len


def _stride(run: SavedRun, corpora: list[Corpus]) -> int:
    """`run` is that of the first corpus. Stores that hold different numbers of documents are measured whole."""
    if len({len(corpus.val) for corpus in corpora}) > 1:
        return 1
    token_bytes = load_tokenizer(run.folder).token_bytes
    size = sum(int(token_bytes[tokens].sum()) for _, tokens, _ in corpora[0].val.blocks())
    return 2 ** max(math.ceil(math.log2(size / MOST_BYTES)), 0)


def _measure(run: SavedRun, corpus: Corpus, stride: int, hardware: Hardware) -> dict[str, Any]:
    """On every `stride`-th validation document. The answer is cached."""
    key = digest(
        Pretrained(str(run.folder)).fingerprint, corpus.fingerprint, _seq_len(run), stride, hardware.precision
    )
    report = read_json(
        cached("losses", key, partial(_write_report, run, corpus, stride, hardware)) / "loss.json"
    )
    return {name: report[name] for name in ("loss", "bits_per_byte")}


def _write_report(run: SavedRun, corpus: Corpus, stride: int, hardware: Hardware, folder: Path) -> None:
    model = load_model(run.folder, hardware.device, hardware.weight_dtype)
    spans = evaluation_spans(corpus.val, _seq_len(run))
    documents = corpus.val.offsets.searchsorted(spans.starts, side="right") - 1
    spans = spans[np.flatnonzero(documents % stride == 0)]
    micro_batch_tokens = hardware.micro_batch_tokens(model.embedding.embedding_dim, len(model.blocks))
    validation = Validation(corpus, load_tokenizer(run.folder), spans, hardware, micro_batch_tokens)
    write_json(folder / "loss.json", asdict(evaluate_loss(model, validation)))


def _with_numbers(run: SavedRun, numbers: dict[str, Any]) -> SavedRun:
    """The run's folder is left as it is."""
    measured_on = run.inputs.measured_on | {MEASURED_AGAIN: " ".join(numbers)}
    return replace(run, result=run.result | numbers, record=run.record | {"measured_on": measured_on})
