"""The model folder. It is also a transformers folder, where an architecture there holds the model."""

from pathlib import Path
from typing import Any

import torch

from lmexp import __version__
from lmexp.checks import UserError
from lmexp.data.tokenizer import Tokenizer
from lmexp.models import llama, xonelm  # noqa: F401  (they register their model types)
from lmexp.models.adapters.merge import merge
from lmexp.models.architecture import OWN_TYPE_KEY
from lmexp.models.base import MODEL_TYPES, AdapterBase, LanguageModel
from lmexp.models.bridge.lookup import transformers_class
from lmexp.models.formats import compressed_tensors, peft
from lmexp.models.formats.adapter_base import (
    base_folder,
    base_name,
    model_fingerprint,
    record_of,
    recorded_base,
)
from lmexp.models.formats.empty import build_empty
from lmexp.models.formats.locate import is_hub_id, locate
from lmexp.models.formats.reloading import check_reloadable
from lmexp.models.formats.rounding import cast_keeping_update
from lmexp.models.formats.weights import (
    copy_weights,
    distinct_weights,
    main_dtype,
    read_weights,
    rounded,
    write_tensors,
)
from lmexp.models.quantized import quantized_layers
from lmexp.models.transforms import change_context
from lmexp.runtime.files import check_format, read_json, staged, write_json
from lmexp.tracking.runs import ADAPTER_CONFIG, is_adapter, is_model_file

FORMAT_VERSION = 1
HALF_DTYPES = (torch.bfloat16, torch.float16)


def load_model(
    path: str | Path, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> LanguageModel:
    """The model of a model folder, a run, a sweep or a Hub id (`owner/name[@revision]`), in eval mode."""
    model = load_for_training(locate_loadable(path))
    if model.adapter_base and not quantized_layers(model):  # a quantized base stays small
        model = merge(model)
        cast_keeping_update(model, dtype)
    return model.to(device, dtype).eval()


def load_for_training(folder: Path) -> LanguageModel:
    """In fp32 on the CPU, and with an adapter still apart from its base."""
    if is_adapter(folder):
        return _load_adapter(folder)
    model_class, arguments = read_config(folder)
    weights = read_weights(folder)
    dtype = main_dtype(weights)
    model = None
    if not is_quantized(folder):
        model = model_class.architecture.load_float(model_class, arguments, folder)
    if model is None:
        model = build_empty(model_class, arguments)
        if is_quantized(folder):
            compressed_tensors.restore_layers(model, read_json(folder / "config.json"), weights, folder)
        copy_weights(model, weights, folder)
        model.verify_after_load()
    model.source_dtype = dtype if dtype in HALF_DTYPES else torch.float32
    return model


def _load_adapter(folder: Path) -> LanguageModel:
    base = describe_base(base_name(folder), base_folder(folder))
    recorded = recorded_base(folder)
    if recorded.get("fingerprint", base.fingerprint) != base.fingerprint:
        raise UserError(
            f"{base.name} has changed since the adapter in {folder} was trained on it. Restore it, or name a copy "
            f"of the original under base_model_name_or_path in {ADAPTER_CONFIG}."
        )
    model = load_for_training(base_folder(folder))
    peft.read_adapter(model, folder)
    if context := recorded.get("context"):
        change_context(model, context)
    if recorded.get("max_positions"):
        model.max_positions = model.config["max_positions"] = recorded["max_positions"]
    model.adapter_base = base
    return model


def describe_base(path: str, folder: Path) -> AdapterBase:
    """`folder` is where `path` led."""
    is_on_hub = is_hub_id(path)
    return AdapterBase(path if is_on_hub else str(folder.resolve()), is_on_hub, model_fingerprint(folder))


def locate_loadable(path: str | Path) -> Path:
    """`locate`, but a Hub model that lmexp cannot load is refused from its config, before its weights are fetched."""
    if is_hub_id(path):
        build_empty(*read_config(locate(path, weights=False)))
    return locate(path)


def load_tokenizer(path: str | Path) -> Tokenizer:
    """The tokenizer of whatever `load_model` takes, or of a tokenizer.json."""
    file = Path(path).expanduser()
    if file.is_file():
        return Tokenizer.load(file)
    folder = locate(path, weights=False)
    if not (folder / "tokenizer.json").exists():
        folder = base_folder(folder, weights=False)
    return Tokenizer.load(folder)


def save_model(model: LanguageModel, tokenizer: Tokenizer, path: str | Path) -> None:
    """Write a model folder, or an adapter's. `path` must be new, empty, or a model folder to replace."""
    folder = Path(path).expanduser().resolve()
    if folder.is_file():
        raise UserError(f"{path} is a file. Give a folder for the model.")
    others = sorted(file.name for file in folder.glob("*") if not is_model_file(file.name))
    if others:
        raise UserError(f"{path} holds {others[0]}, which saving would delete. Give a new or empty folder.")
    if len(tokenizer) > model.vocab_size:
        raise UserError(f"The tokenizer has {len(tokenizer):,} ids, but the model only {model.vocab_size:,}.")
    if model.adapter_base and Path(model.adapter_base.name) == folder:
        raise UserError(f"{path} holds the base of this model's adapter. Give another folder.")
    check_reloadable(model)
    is_exact = all(torch.equal(each.to(model.source_dtype).to(each), each) for each in model.parameters())
    write_model(model, tokenizer, folder, {}, model.source_dtype if is_exact else torch.float32)


def write_model(
    model: LanguageModel,
    tokenizer: Tokenizer,
    folder: Path,
    origin: dict[str, Any],
    dtype: torch.dtype = torch.float32,
) -> None:
    """Replace `folder` whole. `origin` goes into lmexp.json: the run and the model that it came from.

    A float model's fp32 weights are stored in `dtype`.
    """
    with staged(folder) as stage:
        if model.adapter_base:
            peft.write_adapter(model, stage)
            base: dict[str, Any] = record_of(model.adapter_base, folder) | {
                "max_positions": model.max_positions
            }
            if model.context_settings:
                base["context"] = model.context_settings
            origin = origin | {"base": base}
        else:
            _write_whole(model, tokenizer, stage, dtype)
        tokenizer.save(stage)
        write_json(stage / "lmexp.json", {"format_version": FORMAT_VERSION, "lmexp": __version__, **origin})


def _write_whole(model: LanguageModel, tokenizer: Tokenizer, folder: Path, dtype: torch.dtype) -> None:
    config = model.architecture.write_config(model.model_type, model.config)
    if quantized_layers(model):
        quantization = compressed_tensors.describe(model)
        weights = compressed_tensors.stored_weights(model)
        dtype = next((param.dtype for param in model.parameters()), torch.float32)
    else:
        quantization = {}
        weights = {name: rounded(weight, dtype, name) for name, weight in distinct_weights(model).items()}
        dtype = main_dtype(weights)
    config |= {"dtype": str(dtype).removeprefix("torch.")}
    config |= {"bos_token_id": tokenizer.start_id, "eos_token_id": sorted(tokenizer.stop_ids)}
    write_json(folder / "config.json", config | quantization)
    write_tensors(model.architecture.stored_weights(model, weights), folder / "model.safetensors")


def read_config(folder: Path) -> tuple[type[LanguageModel], dict[str, Any]]:
    """The class and its arguments, or those of an adapter's base. Nothing that the folder names is imported."""
    if (folder / "lmexp.json").exists():
        check_format(folder, read_json(folder / "lmexp.json").get("format_version"), FORMAT_VERSION)
    if is_adapter(folder):
        peft.read_adapter_config(folder)
        return read_config(base_folder(folder, weights=False))
    file = folder / "config.json"
    config = read_json(file)
    try:
        model_type = str(config.get(OWN_TYPE_KEY) or config.get("model_type"))
        model_class = MODEL_TYPES.get(model_type) or transformers_class(config)
        _check_causal(config)
        if config.get("quantization_config") is not None:
            compressed_tensors.check_config(config)
        return model_class, model_class.architecture.read_config(model_class, config)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def saved_format(model: LanguageModel) -> str:
    """For the user: the format of the folder that `write_model` makes of it."""
    if model.adapter_base:
        note = "; only lmexp applies its changed context" if model.context_settings else ""
        return f"PEFT's format{note}"
    if model.architecture.fits_transformers(model.config):
        stored = model.architecture.write_config(model.model_type, model.config)
        return f"transformers' format, as {stored['model_type']}"
    return "lmexp's own format, since no architecture of transformers holds all of it"


def is_quantized(folder: Path) -> bool:
    return (
        read_json(base_folder(folder, weights=False) / "config.json").get("quantization_config") is not None
    )


def _check_causal(config: dict[str, Any]) -> None:
    for each in config, config.get("text_config"):
        if isinstance(each, dict) and each.get("is_causal", True) is False:
            raise UserError("is_causal=false lets a token see those that it predicts. Use a causal model.")
