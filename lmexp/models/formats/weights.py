"""A model's weights, to and from files. Nothing here runs a pickle's code."""

import pickle
from collections import Counter
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from lmexp.checks import UserError
from lmexp.kernels.luminav_rule import round_stochastically
from lmexp.models.base import LanguageModel
from lmexp.runtime.files import read_json
from lmexp.runtime.seeds import derive_seed
from lmexp.tracking.runs import ADAPTER_WEIGHTS, is_adapter

WRAPPER_PREFIXES = ("module", "_orig_mod")
ROUNDED_AT_ONCE = {"cpu": 1 << 18, "gpu": 1 << 22}  # weights; the result is the same for any number


def distinct_weights(model: LanguageModel) -> dict[str, Tensor]:
    """The state dict, with a tied weight under its first name only."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def weight_files(folder: Path) -> list[Path]:
    single = folder / (ADAPTER_WEIGHTS if is_adapter(folder) else "model.safetensors")
    if single.exists():
        return [single]
    if (index := folder / "model.safetensors.index.json").exists():
        files = [
            folder / Path(name).name for name in sorted(set(read_json(index).get("weight_map", {}).values()))
        ]
        if missing := [file for file in files if not file.exists()]:
            raise UserError(f"{missing[0]} is missing, though {index.name} lists it. Download it again.")
        return files
    pickled = [file.name for pattern in ("*.bin", "*.pt", "*.pth") for file in folder.glob(pattern)]
    reason = f"only pickled weights ({pickled[0]}), which could run code" if pickled else f"no {single.name}"
    raise UserError(f"{folder} has {reason}. lmexp loads safetensors: save the model in that format.")


def read_weights(folder: Path) -> dict[str, Tensor]:
    return {name: weight for file in weight_files(folder) for name, weight in read_tensors(file).items()}


def read_tensors(file: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(file)
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is damaged or cut off ({error}). Copy or download it again.") from None


def write_tensors(weights: dict[str, Tensor], file: Path) -> None:
    on_cpu = {name: weight.detach().cpu().contiguous() for name, weight in weights.items()}
    try:
        safetensors.torch.save_file(on_cpu, file, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"{error}") from None
    # safetensors makes its file private, unlike the rest of the folder.
    file.chmod(file.parent.stat().st_mode & 0o666)


def main_dtype(weights: dict[str, Tensor]) -> torch.dtype:
    """The type that most of the numbers have."""
    counts: Counter[torch.dtype] = Counter()
    for weight in weights.values():
        counts[weight.dtype] += weight.numel()
    return max(counts, key=counts.__getitem__, default=torch.float32)


def rounded(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Rounds to 16 bits stochastically, so that small updates survive on average. `name` seeds the noise."""
    if weight.dtype != torch.float32 or dtype == torch.float32:
        return weight
    key = derive_seed("saving", name) % 2**32
    size = ROUNDED_AT_ONCE["cpu" if weight.is_cpu else "gpu"]
    parts = enumerate(weight.detach().flatten().split(size))
    result = torch.cat([round_stochastically(part, dtype, key + index * size).cpu() for index, part in parts])
    return result.view(weight.shape)


def read_state_dict(file: Path) -> dict[str, Tensor]:
    """A plain .pt state dict, without the prefixes that DDP and torch.compile add."""
    try:
        state = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, OSError):
        state = None
    if isinstance(state, dict):
        state = next(
            (state[key] for key in ("model", "state_dict", "model_state_dict") if key in state), state
        )
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise UserError(
            f"init_weights: {file} is not a plain state dict. Write it with torch.save(model.state_dict())."
        )
    return {".".join(p for p in name.split(".") if p not in WRAPPER_PREFIXES): t for name, t in state.items()}


@torch.no_grad()
def copy_weights(model: LanguageModel, weights: dict[str, Tensor], source: Path) -> None:
    """Fill the model from weights under its own names or its file's. Every weight must find its place."""
    left = {name: tensor for name, tensor in weights.items() if not name.endswith("rotary_emb.inv_freq")}
    filled: dict[int, str] = {}
    state = model.state_dict(keep_vars=True)
    for name, target in state.items():
        tensor = left.pop(name) if name in left else left.pop(model.architecture.stored_name(name), None)
        if tensor is None:
            continue
        if tensor.shape != target.shape:
            shapes = f"{tuple(tensor.shape)}, but the model's settings give {tuple(target.shape)}"
            raise UserError(
                f"{source}: {model.architecture.stored_name(name)} has shape {shapes}. Make them agree."
            )
        if id(target) in filled and not torch.equal(target, tensor.to(target)):
            raise UserError(
                f"{source}: {name} differs from {filled[id(target)]}, but the settings tie them. Untie them."
            )
        target.copy_(tensor)
        filled[id(target)] = name
    missing = [
        model.architecture.stored_name(name) for name, target in state.items() if id(target) not in filled
    ]
    fix = "The weights and the model's settings must describe one architecture."
    if missing:
        raise UserError(f"{source} lacks {missing[0]}. {fix}")
    if left:
        raise UserError(f"{source} has {next(iter(left))}, which the model has no place for. {fix}")
