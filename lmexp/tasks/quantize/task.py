"""quantize.py: quantize a saved model, and measure what that costs and gains."""

import itertools
import shutil
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from lmexp.checks import Count, UserError, Whole
from lmexp.components import build_settings, section
from lmexp.data.batch import Batch
from lmexp.data.micro_batches import rank_micro_batches
from lmexp.data.sampler import evaluation_spans, training_sampler
from lmexp.data.store.corpus import Corpus, why_empty
from lmexp.inference.engine import InferenceEngine
from lmexp.models.adapters.merge import merge
from lmexp.models.formats.adapter_base import base_folder
from lmexp.models.formats.folder import load_model, write_model
from lmexp.models.formats.weights import weight_files
from lmexp.quant.calibration import batches_of
from lmexp.quant.fidelity import compare, decoding_speeds
from lmexp.quant.gguf.export import BLOCK, check_gguf, write_gguf
from lmexp.quant.gguf.modelfile import modelfile
from lmexp.quant.journal import Journal
from lmexp.quant.own_text import own_text
from lmexp.quant.quantizer import Quantizer, check_request
from lmexp.quant.scheme import FLOAT_TYPES, Scheme
from lmexp.runtime.files import write_text
from lmexp.tasks.history import trainings_behind
from lmexp.tasks.job import Job, check_context
from lmexp.tasks.quantize import summaries
from lmexp.tasks.task import Task
from lmexp.tracking import console, runs
from lmexp.tracking.metric import Metric

JOURNAL = "journal"  # in the run's folder
INT4_KEYS = ("group_size", "symmetric", "double_quant")
WITHOUT_CALIBRATION = ("int4_rtn", "fp8", *FLOAT_TYPES)


@dataclass(frozen=True)
class CalibrationSettings:
    samples: Whole
    seq_len: Count
    own_text: bool | None = None


@dataclass(frozen=True)
class Quantize(Task):
    script = "quantize"
    headline = Metric("kl", higher_is_better=False)
    saves_model = True

    def run(self, job: Job) -> dict[str, Any]:
        run, hardware, folder = job.run, job.hardware, job.run.folder / "model"
        to_gguf = _exports_gguf(job.config)
        scheme = _scheme(section(job.config, "quant"), to_gguf)
        if run.folder.resolve().is_relative_to(job.model.folder.resolve()):
            raise UserError(
                f"{run.path} lies in the source model's folder, which is never changed. Use another."
            )
        source = job.model.load(hardware.device)
        if source.adapter_base and scheme.type not in FLOAT_TYPES:  # only a quantized base is still apart
            console.warn(
                "This adapter's base is quantized, and quantizing it again rounds a small update away. "
                "To keep all of it, use the adapter as it is, or quant=bf16."
            )
        if source.adapter_base or scheme.type in FLOAT_TYPES:
            source = merge(source).eval()
        check_context(source, job.seq_len)
        engine = InferenceEngine(source, job.tokenizer)  # refuses a tokenizer that does not fit, now
        plan = scheme.plan(source)
        if to_gguf:
            check_gguf(source, job.tokenizer, plan.grids)
        settings = build_settings(CalibrationSettings, job.config, "calibration")
        tokens = 0 if scheme.type in WITHOUT_CALIBRATION else settings.samples * settings.seq_len
        check_request(source, scheme, tokens)

        corpus = job.corpus()
        fingerprints = job.fingerprints(corpus)
        run.skip_if_finished(fingerprints)

        batch_tokens = hardware.micro_batch_tokens(source.embedding.embedding_dim, len(source.blocks))
        length = min(settings.seq_len, source.max_positions or settings.seq_len)
        is_own = bool(settings.own_text and tokens)
        calibration = [] if is_own else _calibration(job, corpus, tokens, length, batch_tokens)
        spans = evaluation_spans(corpus.val, job.seq_len, job.settings.eval_max_tokens)
        validation = list(rank_micro_batches(corpus.val, spans, batch_tokens))
        tokens = tokens if is_own else sum(len(batch.tokens) for batch in calibration)
        run.start(fingerprints)
        summaries.show_start(job, source, scheme, plan, tokens, is_own)

        journal = Journal(run.folder / JOURNAL if scheme.type == "int4_distill" else None)
        if is_own:
            written = own_text(source, -(-tokens // length), length, job.settings.seed, journal)
            calibration = batches_of(written, source, batch_tokens)
        quantizer = Quantizer(source, scheme, calibration, held_out=validation[:1])
        origin = {"run": str(run.folder), "source": job.model.path, "quantization": scheme.type}
        write_model(quantizer.run(journal), job.tokenizer, folder, origin)
        quantized = load_model(folder, hardware.device)  # what is measured is what was saved
        if to_gguf:
            write_gguf(quantized, job.tokenizer, folder / "model.gguf", FLOAT_TYPES.get(scheme.type))
            write_text(folder / "Modelfile", modelfile(job.tokenizer, "model.gguf", _trained_system(job)))

        fidelity = compare(source, quantized, validation)
        for model in source, quantized:
            model.to(hardware.inference_dtype)
        speeds = decoding_speeds([engine, InferenceEngine(quantized, job.tokenizer)])
        result = {
            "before": _side(fidelity.source_perplexity, job.model.folder, speeds[0]),
            "after": _side(fidelity.perplexity, folder, speeds[1]),
            "kl": fidelity.kl,
            "top1_agreement": fidelity.top1_agreement,
            "tokens": fidelity.tokens,
            "calibration_tokens": sum(len(batch.tokens) for batch in calibration),
            "worst_layers": summaries.worst_layers(quantizer.layer_errors),
            "notes": summaries.notes(quantized, scheme),
        }
        summaries.log_tables(run, result)
        job.after_finish.append(partial(shutil.rmtree, run.folder / JOURNAL, ignore_errors=True))
        return result

    def report(self, job: Job, result: dict[str, Any]) -> None:
        summaries.show_result(job.run, result)


def _exports_gguf(config: dict[str, Any]) -> bool:
    if config.get("export") not in (None, "gguf"):
        raise UserError(f"export={config['export']} is not valid. Choose from: gguf, null.")
    return config.get("export") == "gguf"


def _trained_system(job: Job) -> str | None:
    """The system text of the training that made the model, unless another is given."""
    configs = [
        job.config,
        *map(runs.read_config, itertools.islice(trainings_behind(str(job.model.folder)), 1)),
    ]
    return next(filter(None, (config["data"].get("system") for config in configs)), None)


def _scheme(node: dict[str, Any], to_gguf: bool) -> Scheme:
    if unknown := set(node) - {field.name for field in fields(Scheme)}:
        raise UserError(f"quant.{min(unknown)} is not a setting. --cfg job lists them all.")
    given = {key: value for key, value in node.items() if value is not None}
    if "type" not in given:
        raise UserError("quant.type is missing. Choose one with quant=, as in quant=int4_gptq.")
    defaults: dict[str, Any] = {"group_size": BLOCK} if to_gguf else {}
    scheme = Scheme(**defaults | given)
    # Not an error, so that one sweep can hold int4 and 8-bit types.
    for key in () if scheme.is_int4 else INT4_KEYS:
        if key in given and given[key] != getattr(Scheme, key):
            console.warn(f"quant.{key} applies to the int4 types only. {scheme.type} has no groups.")
    return scheme


def _calibration(job: Job, corpus: Corpus, wanted: int, length: int, max_tokens: int) -> list[Batch]:
    """The start of the training split's shuffled stream. Short documents count like any other."""
    if not wanted:
        return []
    if not len(corpus.train):
        raise UserError(why_empty(corpus, str(job.data)))
    spans = training_sampler(corpus, "text", -(-wanted // length), length, job.settings.seed).spans(1)
    if (found := spans.num_tokens) < wanted:
        console.warn(
            f"{job.data} has {found:,} training tokens, fewer than the {wanted:,} asked for. All are used."
        )
    return list(rank_micro_batches(corpus.train, spans, max_tokens))


def _side(perplexity: float, folder: Path, speed: float) -> dict[str, Any]:
    size = sum(file.stat().st_size for each in {folder, base_folder(folder)} for file in weight_files(each))
    return {"perplexity": perplexity, "bytes": size, "tokens_per_second": speed}
