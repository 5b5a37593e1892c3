"""Tokenizers and token stores, kept under a fingerprint of everything that went into them."""

import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from lmexp.runtime.files import staged


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "lmexp"
    return Path(os.environ.get("LMEXP_CACHE", default)).expanduser().absolute()


def cached(section: str, key: str, build: Callable[[Path], None]) -> Path:
    """The entry's folder. If it is missing, one process fills it with `build` while the others wait."""
    folder = cache_folder() / section / key
    if not folder.exists():
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                with staged(folder) as stage:
                    build(stage)
    return folder
