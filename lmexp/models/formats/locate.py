"""From what a user gives as a model's path to the folder that holds it."""

from pathlib import Path

from lmexp.checks import UserError
from lmexp.data.tokenizer import TOKENIZER_FILES
from lmexp.runtime.hub import download
from lmexp.tracking.runs import ADAPTER_CONFIG, ADAPTER_WEIGHTS, best_run, holds_model, model_of

# Not *.safetensors: some repositories hold the same weights again under another name.
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", ADAPTER_WEIGHTS)
SMALL_FILES = (*TOKENIZER_FILES, ADAPTER_CONFIG, "lmexp.json")


def is_hub_id(path: str | Path) -> bool:
    """As far as its spelling tells, and unless a folder has that name."""
    if isinstance(path, Path) or Path(path).expanduser().exists():
        return False
    return not (path.startswith((".", "/", "~", "outputs/")) or ":" in path or "\\" in path)


def locate(path: str | Path, weights: bool = True) -> Path:
    """A model folder, given one, a run, a sweep, or a Hub id with an optional `@revision`."""
    folder = Path(path).expanduser()
    if folder.is_file():
        hint = (
            " To start from a .pt file, use init_weights=."
            if folder.suffix in (".pt", ".pth", ".bin")
            else ""
        )
        raise UserError(f"{path} is a file. Give the model's folder.{hint}")
    if not folder.is_dir():
        if not is_hub_id(path):
            raise UserError(f"There is no folder {path}. Check the path.")
        return download(str(path), SMALL_FILES + (WEIGHT_FILES if weights else ()))
    if holds_model(folder) or (folder / "tokenizer.json").exists():
        return folder
    if found := model_of(best_run(folder) or folder):
        return found
    raise UserError(f"{path} holds no model: it has no config.json, and is no run or sweep that saved one.")
