"""Finding the model that something was trained from again, and noticing when it is no longer the same."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from lmexp.checks import UserError
from lmexp.models.base import AdapterBase
from lmexp.models.formats.earlier import versions_of
from lmexp.models.formats.locate import is_hub_id, locate
from lmexp.models.formats.peft import read_peft_config
from lmexp.models.formats.weights import weight_files
from lmexp.runtime.files import digest, file_digest, read_json
from lmexp.tracking.runs import ADAPTER_CONFIG, is_adapter, model_of

KEY = "base_model_name_or_path"


def base_name(adapter: Path) -> str:
    """A folder or a Hub id. A base is found after it has moved together with the adapter, or was replaced."""
    config = read_peft_config(adapter)
    name, revision = config.get(KEY), config.get("revision")
    fix = f"Put its folder or Hub id under {KEY} in {adapter / ADAPTER_CONFIG}."
    if not name or not isinstance(name, str):
        raise UserError(f"The adapter names no base model. {fix}")
    recorded = recorded_base(adapter)
    places = [Path(name).expanduser()]
    if relative := recorded.get("relative_path"):
        places.insert(0, (adapter / relative).resolve())  # in a copy of both folders, the copy is meant
    if found := find_model(places, recorded.get("fingerprint")):
        return str(found)
    if not is_hub_id(name):
        raise UserError(f"The adapter's base model is no longer in {name}. {fix}")
    return f"{name}@{revision}" if revision else name


def find_model(places: list[Path], fingerprint: str | None) -> Path | None:
    """The model with this fingerprint that is or was in one of the places, or else the first that is there now."""
    candidates = [each.resolve() for place in places for each in versions_of(model_of(place) or place)]
    candidates = list(dict.fromkeys(candidates))
    if fingerprint and len(candidates) > 1:
        for folder in candidates:
            with suppress(UserError):
                if _remembered_fingerprint(folder, weight_files(folder)[0].stat().st_ctime_ns) == fingerprint:
                    return folder
    return next(iter(candidates), None)


@cache
def _remembered_fingerprint(folder: Path, written_at: int) -> str:
    """Loading an adapter looks for its base many times. The base that is chosen is checked afresh."""
    return model_fingerprint(folder)


def model_fingerprint(folder: Path) -> str:
    if is_adapter(folder):
        settings = read_json(folder / ADAPTER_CONFIG) | {KEY: None}  # the base may move
        return digest(settings, file_digest(*weight_files(folder)), model_fingerprint(base_folder(folder)))
    return digest([file_digest(file) for file in (folder / "config.json", *weight_files(folder))])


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
