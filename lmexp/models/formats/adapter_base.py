"""Finding an adapter's base model again, and noticing when it is no longer the same."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmexp.checks import UserError
from lmexp.models.base import AdapterBase
from lmexp.models.formats.locate import is_hub_id, locate
from lmexp.runtime.files import read_json
from lmexp.tracking.runs import ADAPTER_CONFIG, holds_model, is_adapter, model_of

KEY = "base_model_name_or_path"


def base_name(adapter: Path) -> str:
    """A folder or a Hub id. A folder that has moved together with the adapter is found."""
    config = read_json(adapter / ADAPTER_CONFIG)
    name, revision = config.get(KEY), config.get("revision")
    fix = f"Put its folder or Hub id under {KEY} in {adapter / ADAPTER_CONFIG}."
    if not name or not isinstance(name, str):
        raise UserError(f"The adapter names no base model. {fix}")
    relative = recorded_base(adapter).get("relative_path")
    for place in Path(name).expanduser(), *([adapter / relative] if relative else []):
        if found := place if holds_model(place) else model_of(place):
            return str(found.resolve())
    if not is_hub_id(name):
        raise UserError(f"The adapter's base model is no longer in {name}. {fix}")
    return f"{name}@{revision}" if revision else name


def base_folder(folder: Path, weights: bool = True) -> Path:
    """The folder with the whole model's config and weights: this one, unless it holds an adapter."""
    if not is_adapter(folder):
        return folder
    base = locate(base_name(folder), weights)
    if is_adapter(base):
        raise UserError(
            f"The base of {folder} is an adapter too. Merge that one with quantize.py quant=bf16."
        )
    return base


def recorded_base(adapter: Path) -> dict[str, Any]:
    """Empty for an adapter that another tool wrote."""
    file = adapter / "lmexp.json"
    return read_json(file).get("base", {}) if file.exists() else {}


def record_of(base: AdapterBase, adapter: Path) -> dict[str, Any]:
    """For the adapter's lmexp.json."""
    record = {"fingerprint": base.fingerprint}
    if not base.is_on_hub:
        with suppress(ValueError):  # on Windows, another drive has no relative path
            record["relative_path"] = Path(os.path.relpath(base.name, adapter.resolve())).as_posix()
    return record
