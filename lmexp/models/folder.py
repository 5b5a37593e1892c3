"""The model folder. A Llama-family one is also a transformers folder."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lmexp import __version__
from lmexp.checks import UserError
from lmexp.data.tokenizer import Tokenizer
from lmexp.models import llama_format, quantized_format
from lmexp.models.base import MODEL_TYPES, LanguageModel
from lmexp.models.llama import Llama
from lmexp.models.locate import locate
from lmexp.models.quantized import quantized_layers
from lmexp.models.weights import copy_weights, distinct_weights, read_weights, weight_files, write_weights
from lmexp.models.xonelm import XoneLM  # noqa: F401  (registers its model_type)
from lmexp.runtime.files import check_format, digest, file_digest, read_json, staged, write_json

FORMAT_VERSION = 1


def load_model(
    path: str | Path, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> LanguageModel:
    """The model of a model folder, a run, a sweep or a Hub id (`owner/name[@revision]`), in eval mode."""
    folder = locate(path)
    model_class, arguments = read_config(folder)
    weights = read_weights(folder)
    model = build_empty(model_class, arguments)
    if is_quantized(folder):
        quantized_format.restore_layers(model, read_json(folder / "config.json"), weights, folder)
    copy_weights(model, weights, folder)
    return model.to(device, dtype).eval()


def load_tokenizer(path: str | Path) -> Tokenizer:
    """The tokenizer of whatever `load_model` takes, or of a tokenizer.json."""
    file = Path(path).expanduser()
    return Tokenizer.load(file if file.is_file() else locate(path, weights=False))


def save_model(model: LanguageModel, tokenizer: Tokenizer, folder: Path, origin: dict[str, Any]) -> None:
    """Replace `folder` whole. `origin` goes into lmexp.json: the run and the model that it came from."""
    if type(model) is Llama:
        config = llama_format.to_transformers(model.config)
    else:
        config = {"model_type": model.model_type, **model.config}
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    config |= {"dtype": dtype, "bos_token_id": tokenizer.start_id, "eos_token_id": sorted(tokenizer.stop_ids)}
    if quantized_layers(model):
        config |= quantized_format.describe(model)
        weights = quantized_format.stored_weights(model)
    else:
        weights = distinct_weights(model)
    with staged(folder) as stage:
        write_json(stage / "config.json", config)
        write_weights(model, weights, stage)
        tokenizer.save(stage)
        write_json(stage / "lmexp.json", {"format_version": FORMAT_VERSION, "lmexp": __version__, **origin})


def read_config(folder: Path) -> tuple[type[LanguageModel], dict[str, Any]]:
    """The class and its arguments. `model_type` is looked up among classes already imported."""
    if (folder / "lmexp.json").exists():
        check_format(folder, read_json(folder / "lmexp.json").get("format_version"), FORMAT_VERSION)
    file = folder / "config.json"
    config = read_json(file)
    model_type = str(config.get("model_type"))
    try:
        if "quantization_config" in config:
            quantized_format.check_config(config)
        if model_type in llama_format.FAMILIES:
            return Llama, llama_format.from_transformers(config)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
    if model_type not in MODEL_TYPES:
        known = ", ".join(sorted({*MODEL_TYPES, *llama_format.FAMILIES}))
        raise UserError(
            f"{file}: the architecture {model_type!r} is not supported. lmexp has {known}; "
            "for a class of your own, import it or name its module in plugins=[…]."
        )
    accepted = inspect.signature(MODEL_TYPES[model_type].__init__).parameters
    return MODEL_TYPES[model_type], {name: value for name, value in config.items() if name in accepted}


def is_quantized(folder: Path) -> bool:
    return "quantization_config" in read_json(folder / "config.json")


def model_fingerprint(folder: Path) -> str:
    return digest([file_digest(file) for file in (folder / "config.json", *weight_files(folder))])


def build_empty(model_class: Callable[..., LanguageModel], arguments: dict[str, Any]) -> LanguageModel:
    """A model whose weights are about to be overwritten, so no time or random numbers go into them."""
    with _SkipInitialization(), torch.random.fork_rng(devices=[]):
        return model_class(**arguments)


class _SkipInitialization(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))
