"""Tokenizers and token stores, kept under a fingerprint of everything that went into them."""

import errno
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from lmexp.checks import UserError
from lmexp.runtime.files import read_json, staged, write_json
from lmexp.tracking import console

CACHE_VERSION = 3  # raise it when the same files would give other tokens
CHECKSUMS = ".checksums.json"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "lmexp"
    return Path(os.environ.get("LMEXP_CACHE", default)).expanduser().absolute()


def cached(section: str, key: str, build: Callable[[Path], None]) -> Path:
    """The entry's folder. If it is missing or damaged, one process fills it with `build` while others wait."""
    folder = cache_folder() / section / key
    if _is_sound(folder):
        return folder
    with _lock(folder):
        if not _is_sound(folder):
            if folder.exists():
                console.warn(f"{folder} is damaged, and is built again.")
            with staged(folder) as stage:
                build(stage)
                write_json(stage / CHECKSUMS, _checksums(stage))
    return folder


def entry_files(section: str) -> Iterator[Path]:
    """The files that lmexp wrote there. LMEXP_CACHE may name a folder that holds others too."""
    for listing in sorted(cache_folder().glob(f"{section}/*/{CHECKSUMS}")):
        with suppress(UserError):
            yield from (listing.parent / name for name in read_json(listing) if ".." not in Path(name).parts)
        yield from (listing, listing.parent.with_suffix(".lock"))


def _lock(folder: Path) -> FileLock:
    file = folder.with_suffix(".lock")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise
        raise UserError(
            f"The cache {cache_folder()} cannot be written to ({error.strerror}). "
            "Set the environment variable LMEXP_CACHE to a folder that can."
        ) from None
    return FileLock(file)


def _is_sound(folder: Path) -> bool:
    try:
        return read_json(folder / CHECKSUMS) == _checksums(folder)
    except (UserError, OSError):
        return False


def _checksums(folder: Path) -> dict[str, int]:
    files = (file for file in folder.rglob("*") if file.is_file() and not file.name.startswith("."))
    return {file.relative_to(folder).as_posix(): _crc(file) for file in files}


def _crc(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
