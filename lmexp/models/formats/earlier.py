"""A run's earlier models. One that something was trained from is kept when the run replaces it.

An adapter is useless without its base, and a stopped fine-tune cannot continue without its source. Training never
writes into its source's folder, so it leaves its mark in the cache.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from lmexp.data.store.cache import cache_folder
from lmexp.runtime.files import file_digest, read_json, staged
from lmexp.tracking.runs import holds_model
from lmexp.tracking.sweeps import STALE


def mark_as_used(model: Path) -> None:
    with suppress(OSError):  # a model that no run made has no lmexp.json, and no run replaces it
        mark = _mark_of(model)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def is_used(model: Path) -> bool:
    return (model / "lmexp.json").exists() and _mark_of(model).exists()


def keep(model: Path) -> None:
    """Give best/ or final/ a second name, such as best-step-40-1a2b3c. Its files are linked, and not copied."""
    if not (model / "lmexp.json").exists():
        return
    step = read_json(model / "lmexp.json").get("step")
    kept = model.with_name(f"{model.name}-step-{step}-{_mark_of(model).name[:6]}")
    if not kept.exists():
        with staged(kept) as stage:
            shutil.copytree(model, stage, copy_function=_link_or_copy, dirs_exist_ok=True)


def keep_if_used(model: Path) -> None:
    if is_used(model):
        keep(model)


def versions_of(model: Path) -> list[Path]:
    """The folder, and those that hold what it once did: in its run, and in the jobs that its sweep set aside."""
    run, name = model.parent, model.name
    set_aside = [job for job in run.parent.glob(f"{STALE}/*") if job.name.rpartition(".")[0] == run.name]
    found = []
    for place in run, *sorted(set_aside):
        found += [
            place / name,
            *sorted(each for each in place.glob("*-step-*") if each.name.startswith(name)),
        ]
    return [folder for folder in found if holds_model(folder)]


def _mark_of(model: Path) -> Path:
    """lmexp.json names the run, the step and the loss, so it identifies the model wherever it is moved."""
    return cache_folder() / "used" / file_digest(model / "lmexp.json")


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has links
        shutil.copy2(source, target)
