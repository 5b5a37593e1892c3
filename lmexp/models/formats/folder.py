"""The model folder. A Llama-family one is also a transformers folder."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.overrides import TorchFunctionMode

from lmexp import __version__
from lmexp.checks import UserError
from lmexp.data.tokenizer import Tokenizer
from lmexp.models import llama, xonelm  # noqa: F401  (they register their model types)
from lmexp.models.base import MODEL_TYPES, LanguageModel
from lmexp.models.formats import compressed_tensors
from lmexp.models.formats.locate import is_hub_id, locate
from lmexp.models.formats.weights import (
    copy_weights,
    distinct_weights,
    read_weights,
    weight_files,
    write_weights,
)
from lmexp.models.quantized import quantized_layers
from lmexp.runtime.files import check_format, digest, file_digest, read_json, staged, to_json, write_json
from lmexp.runtime.hardware import machine_memory_bytes
from lmexp.tracking import console
from lmexp.tracking.runs import is_model_file

FORMAT_VERSION = 1


def load_model(
    path: str | Path, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> LanguageModel:
    """The model of a model folder, a run, a sweep or a Hub id (`owner/name[@revision]`), in eval mode."""
    folder = locate_loadable(path)
    model_class, arguments = read_config(folder)
    weights = read_weights(folder)
    model = build_empty(model_class, arguments)
    if is_quantized(folder):
        compressed_tensors.restore_layers(model, read_json(folder / "config.json"), weights, folder)
    copy_weights(model, weights, folder)
    return model.to(device, dtype).eval()


def locate_loadable(path: str | Path) -> Path:
    """`locate`, but a Hub model that lmexp cannot load is refused from its config, before its weights are fetched."""
    if is_hub_id(path):
        build_empty(*read_config(locate(path, weights=False)))
    return locate(path)


def load_tokenizer(path: str | Path) -> Tokenizer:
    """The tokenizer of whatever `load_model` takes, or of a tokenizer.json."""
    file = Path(path).expanduser()
    return Tokenizer.load(file if file.is_file() else locate(path, weights=False))


def save_model(model: LanguageModel, tokenizer: Tokenizer, path: str | Path) -> None:
    """Write a model folder, float or quantized. `path` must be new, empty, or a model folder to replace."""
    folder = Path(path).expanduser().resolve()
    if folder.is_file():
        raise UserError(f"{path} is a file. Give a folder for the model.")
    others = sorted(file.name for file in folder.glob("*") if not is_model_file(file.name))
    if others:
        raise UserError(f"{path} holds {others[0]}, which saving would delete. Give a new or empty folder.")
    if len(tokenizer) > model.vocab_size:
        raise UserError(f"The tokenizer has {len(tokenizer):,} ids, but the model only {model.vocab_size:,}.")
    check_reloadable(model)
    write_model(model, tokenizer, folder, origin={})


def write_model(model: LanguageModel, tokenizer: Tokenizer, folder: Path, origin: dict[str, Any]) -> None:
    """Replace `folder` whole. `origin` goes into lmexp.json: the run and the model that it came from."""
    config = model.architecture.write_config(model)
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    config |= {"dtype": dtype, "bos_token_id": tokenizer.start_id, "eos_token_id": sorted(tokenizer.stop_ids)}
    if quantized_layers(model):
        config |= compressed_tensors.describe(model)
        weights = compressed_tensors.stored_weights(model)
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
    if model_type not in MODEL_TYPES:
        raise UserError(
            f"{file}: the architecture {model_type!r} is not supported. lmexp has {', '.join(sorted(MODEL_TYPES))}; "
            "for a class of your own, import it or name its module in plugins=[…]."
        )
    model_class = MODEL_TYPES[model_type]
    try:
        if "quantization_config" in config:
            compressed_tensors.check_config(config)
        return model_class, model_class.architecture.read_config(model_class, config)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def check_reloadable(model: LanguageModel) -> None:
    """Refuse a model that its config.json would not build again."""
    try:
        stored = json.loads(to_json(model.architecture.write_config(model)))
        rebuilt = build_empty(type(model), model.architecture.read_config(type(model), stored))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"A saved {type(model).__name__} could not be loaded again ({error}). "
            "Its constructor must take JSON values, by name."
        ) from None
    if not quantized_layers(model) and _shapes(rebuilt) != _shapes(model):
        raise UserError(
            f"A saved {type(model).__name__} could not be loaded again: its constructor's arguments give "
            "other weights than it has. Make every choice of layers or sizes an argument."
        )


def _shapes(model: LanguageModel) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in model.state_dict().items()}


def is_quantized(folder: Path) -> bool:
    return "quantization_config" in read_json(folder / "config.json")


def model_fingerprint(folder: Path) -> str:
    return digest([file_digest(file) for file in (folder / "config.json", *weight_files(folder))])


def build_empty(model_class: Callable[..., LanguageModel], arguments: dict[str, Any]) -> LanguageModel:
    """A model whose weights are about to be overwritten, so no time or random numbers go into them."""
    with _EmptyWeights(), torch.random.fork_rng(devices=[]):
        return model_class(**arguments)


class _EmptyWeights(TorchFunctionMode):
    """Skips initialization, and refuses a model that cannot fit before its memory is asked for."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.limit = 0, machine_memory_bytes() + psutil.swap_memory().total

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        if func in (torch.empty, torch.randn) and args:
            self.bytes += 4 * math.prod(args[0] if isinstance(args[0], Sequence) else args)
            if self.bytes > self.limit:
                raise UserError(
                    f"The model's weights would take more than this machine's {console.size(self.limit)} of memory. "
                    "Check its sizes, or use a smaller one."
                )
        return func(*args, **(kwargs or {}))
