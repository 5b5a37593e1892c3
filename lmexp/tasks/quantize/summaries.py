"""What quantize.py tells its user before and after the work."""

import re
from typing import Any

from lmexp.models.base import LanguageModel
from lmexp.models.formats.folder import load_tokenizer
from lmexp.models.grids import Int4Grid
from lmexp.models.quantized import quantized_layers
from lmexp.quant.scheme import FLOAT_TYPES, Plan, Scheme
from lmexp.quant.size import GIGABYTE, estimate_model_size, quantized_bytes
from lmexp.tasks.job import Job
from lmexp.tracking import console
from lmexp.tracking.commands import command, override, quoted
from lmexp.tracking.run import Run

WORST_LAYERS = 5
COLUMNS = ("measure", "before", "after")


def show_start(job: Job, model: LanguageModel, scheme: Scheme, plan: Plan, tokens: int, is_own: bool) -> None:
    """`tokens` are those for calibration, and `is_own` says that the model writes them."""
    formats = ("fp32", "fp16", "int8", "int4")
    rows = []
    for embeddings in False, True:
        sizes = estimate_model_size(model, embeddings)
        rows.append(
            [str(embeddings).lower(), *(console.size(GIGABYTE * sizes[f"{each}_gb"]) for each in formats)]
        )
    console.table("Estimated sizes", ["quant.embeddings", *formats], rows)

    groups = sorted({grid.group_size for grid in plan.grids.values() if isinstance(grid, Int4Grid)})
    text = "that the model writes" if is_own else f"of the training split of {job.data}"
    facts = {
        "model": f"{model.model_type}, {model.num_parameters():,} parameters, from {job.model.path}",
        "device": job.hardware.name,
        "type": scheme.type + (f", in groups of {' and '.join(map(str, groups))}" if groups else ""),
        "calibration": f"{tokens:,} tokens {text}" if tokens else "none",
        "result": f"{len(plan.grids)} quantized layers, about {console.size(quantized_bytes(model, scheme))}",
    }
    if scheme.type in FLOAT_TYPES:
        facts["result"] = f"a plain model folder, about {console.size(2 * model.num_parameters())}"
    console.facts("Quantizing", facts)
    if plan.left_float:
        console.facts("Left in float", {reason: _listed(plan, reason) for reason in plan.left_float.values()})
    if scheme.type == "int4_distill" and not job.run.launch.sweep:
        folder = override("hydra.run.dir", job.run.path)
        console.say(f"\nIf this is stopped, it continues when you repeat the command with {folder}")
    console.say()


def _listed(plan: Plan, reason: str) -> str:
    """The layers left in float for that reason. One that is in every block is named once."""
    names = [name for name, why in plan.left_float.items() if why == reason]
    others = {_in_any_block(name) for name in (*plan.grids, *plan.left_float) if name not in names}
    return ", ".join(
        dict.fromkeys(name if _in_any_block(name) in others else _in_any_block(name) for name in names)
    )


def _in_any_block(name: str) -> str:
    return re.sub(r"^blocks\.\d+", "blocks.*", name)


def worst_layers(errors: dict[str, float]) -> list[dict[str, Any]]:
    ranked = sorted(errors.items(), key=lambda item: -item[1])
    return [{"layer": name, "error": error} for name, error in ranked[:WORST_LAYERS]]


def notes(model: LanguageModel, scheme: Scheme) -> list[str]:
    """What the user might expect of the result, and should not."""
    layers, said = quantized_layers(model), []
    if not layers:
        return []
    if not any(layer.has_kernel for layer in layers.values()):
        dtype = f" with quant.compute_dtype={scheme.compute_dtype}" if scheme.dtype else ""
        said.append(
            f"There is no {scheme.type} kernel on {model.device.type}{dtype}, so here the gain is size only."
        )
    table, reason = layers.get("embedding"), None
    if getattr(model, "transposed_weights", None):
        reason = f"quantized layers for {model.model_type}"
    elif not model.architecture.fits_transformers(model.config):
        parts = " with these parts" if model.architecture.is_standard else ""
        reason = f"{type(model).__name__} architecture{parts}"
    elif scheme.is_int4 and scheme.double_quant:
        reason = "8-bit scales (quant.double_quant)"
    elif table and (table is model.head or isinstance(table.grid, Int4Grid)):
        reason = "tied or int4 quantized embeddings (quant.embeddings)"
    if table and not (table is not model.head and isinstance(table.grid, Int4Grid) and table.grid.symmetric):
        said.append("vLLM loads quantized embeddings only if they are untied, symmetric int4.")
    if scheme.is_int4 and model.architecture.runs_in_transformers and not reason:
        said.append(
            "transformers cannot run int4 layers in every architecture. Try the folder there before you share it."
        )
    return said + ([f"Only lmexp loads model.safetensors: transformers has no {reason}."] if reason else [])


def _comparison(result: dict[str, Any]) -> dict[str, list[Any]]:
    def both(key: str) -> list[Any]:
        return [result[side][key] for side in ("before", "after")]

    return {
        "perplexity": both("perplexity"),
        "KL": [None, result["kl"]],
        "top-1 agreement": [None, result["top1_agreement"]],
        "bytes on disk": both("bytes"),
        "tokens/s": both("tokens_per_second"),
    }


def log_tables(run: Run, result: dict[str, Any]) -> None:
    rows = [[name, *values] for name, values in _comparison(result).items()]
    run.wandb.table("quantization/before_and_after", COLUMNS, rows, None)
    worst = [list(entry.values()) for entry in result["worst_layers"]]
    run.wandb.table("quantization/worst_layers", ("layer", "error"), worst, None)


def show_result(run: Run, result: dict[str, Any]) -> None:
    worst = [list(entry.values()) for entry in result["worst_layers"]]
    if worst:
        console.table("Worst layers", ("layer", "relative error of its output"), worst)
    shown = _comparison(result)
    shown["bytes on disk"] = [console.size(count) for count in shown["bytes on disk"]]
    shown["tokens/s"] = [f"{speed:,.1f}" for speed in shown["tokens/s"]]
    title = f"On {result['tokens']:,} tokens of the validation split"
    console.table(title, COLUMNS, [[name, *values] for name, values in shown.items()])
    console.say("\n".join(["", *result["notes"], f"Saved in {run.path}/model"]))

    chat = bool(load_tokenizer(run.folder / "model").chat_template)
    if not run.launch.sweep:
        overrides = {"task": "generate", "model.path": run.path} | ({"task.chat": "true"} if chat else {})
        console.say(f"\nNext, try it: {command('evaluate', overrides, run.inputs.plugins())}")
    if run.config.get("export"):
        file = quoted([f"{run.path}/model/model.gguf"])
        words = f"llama-cli -m {file}" if chat else f"llama-completion -m {file} -p The -n 64"
        console.say(f"In llama.cpp: {words}")
        console.say(f"In Ollama: ollama create my-model -f {quoted([f'{run.path}/model/Modelfile'])}")
