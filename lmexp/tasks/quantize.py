"""quantize.py: quantize a saved model, and measure what that costs and gains."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.data.sampler import Sampler, evaluation_pieces, own_batches
from lmexp.data.store import Corpus
from lmexp.inference.engine import InferenceEngine
from lmexp.models.base import LanguageModel
from lmexp.models.folder import load_model, save_model
from lmexp.models.weights import weight_files
from lmexp.quant.fidelity import compare, decoding_speeds
from lmexp.quant.gguf_export import BLOCK, check_gguf, write_gguf
from lmexp.quant.quantizer import Quantizer
from lmexp.quant.scheme import Scheme
from lmexp.tasks import quantize_summaries as summaries
from lmexp.tasks.model_job import ModelJob, check_context
from lmexp.tasks.summaries import why_empty
from lmexp.tracking import console

INT4_KEYS = ("group_size", "symmetric", "double_quant")
WITHOUT_CALIBRATION = ("int4_rtn", "fp8")


@dataclass(frozen=True)
class Quantize:
    script: ClassVar = "quantize"
    reads_data: ClassVar = "any"
    headline: ClassVar = "kl"

    def __call__(self, job: ModelJob) -> dict[str, Any]:
        run, hardware, to_gguf = job.run, job.hardware, _exports_gguf(job.run.config)
        scheme, folder = _scheme(run.config["quant"], to_gguf), run.folder / "model"
        if run.folder.resolve().is_relative_to(job.model.folder.resolve()):
            raise UserError(
                f"{run.path} lies in the source model's folder, which is never changed. Use another."
            )
        source = load_model(job.model.folder, hardware.device)
        check_context(source, job.seq_len)
        engine = InferenceEngine(source, job.tokenizer)  # refuses a tokenizer that does not fit, now
        plan = scheme.plan(source)
        if to_gguf:
            check_gguf(source, job.tokenizer, plan.grids)
        corpus = job.corpus()
        fingerprints = job.fingerprints(corpus)
        if result := run.finished(fingerprints):
            console.say(f"{run.path} has finished this experiment already.")
            summaries.show_result(run, result)
            return result

        batch_tokens = hardware.micro_batch_tokens(source.embedding.embedding_dim, len(source.blocks))
        calibration = _calibration(job, corpus, scheme, source, batch_tokens)
        pieces = evaluation_pieces(corpus.val, job.seq_len, job.settings.eval_max_tokens)
        validation = list(own_batches(corpus.val, pieces, batch_tokens))
        quantizer = Quantizer(source, scheme, calibration, held_out=validation[:1])
        run.start(fingerprints)
        summaries.show_start(job, source, scheme, plan, calibration)

        origin = {"run": str(run.folder), "source": job.model.path, "quantization": scheme.type}
        save_model(quantizer.run(), job.tokenizer, folder, origin)
        quantized = load_model(folder, hardware.device)  # what is measured is what was saved
        if to_gguf:
            write_gguf(quantized, job.tokenizer, folder / "model.gguf")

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
        result = run.finish(result)
        summaries.show_result(run, result)
        return result


def _exports_gguf(config: dict[str, Any]) -> bool:
    if config["export"] not in (None, "gguf"):
        raise UserError(f"export={config['export']} is not valid. Choose from: gguf, null.")
    return config["export"] == "gguf"


def _scheme(node: dict[str, Any], to_gguf: bool) -> Scheme:
    if unknown := set(node) - {field.name for field in fields(Scheme)}:
        raise UserError(f"quant.{min(unknown)} is not a setting. --help lists them all.")
    given = {key: value for key, value in node.items() if value is not None}
    defaults: dict[str, Any] = {"group_size": BLOCK} if to_gguf else {}
    scheme = Scheme(**defaults | given)
    # Not an error, so that one sweep can hold int4 and 8-bit types.
    for key in () if scheme.is_int4 else INT4_KEYS:
        if key in given and given[key] != getattr(Scheme, key):
            console.warn(
                f"quant.{key} applies to the int4 types only. {scheme.type} has one scale for each row."
            )
    return scheme


def _calibration(
    job: ModelJob, corpus: Corpus, scheme: Scheme, model: LanguageModel, max_tokens: int
) -> list[Batch]:
    """The start of the training split's shuffled stream. Short documents count like any other."""
    settings = job.run.config["calibration"]
    for key, least in ("samples", 0), ("seq_len", 1):
        if type(settings[key]) is not int or settings[key] < least:
            raise UserError(
                f"calibration.{key}={settings[key]} is not valid: it should be a whole number from {least}."
            )
    wanted = settings["samples"] * settings["seq_len"]
    if scheme.type in WITHOUT_CALIBRATION or not wanted:
        return []
    if not len(corpus.train):
        raise UserError(why_empty(corpus, str(job.data)))
    length = min(settings["seq_len"], model.max_positions or wanted)
    pieces = Sampler(corpus.train, "text", -(-wanted // length), length, job.settings.seed).pieces(1)
    if (found := int(pieces[:, 1].sum())) < wanted:
        console.warn(
            f"{job.data} has {found:,} training tokens, fewer than the {wanted:,} asked for. All are used."
        )
    return list(own_batches(corpus.train, pieces, max_tokens))


def _side(perplexity: float, folder: Path, speed: float) -> dict[str, Any]:
    size = sum(file.stat().st_size for file in weight_files(folder))
    return {"perplexity": perplexity, "bytes": size, "tokens_per_second": speed}
