"""Files and folders that appear whole or not at all."""

import filecmp
import hashlib
import json
import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lmexp.checks import UserError

RENAME_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2, 4)  # seconds
# Of file names on Windows: characters, endings and whole names.
ILLEGAL = re.compile(r'[<>:"/\\|?*\x00-\x1f]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))', re.IGNORECASE)


def legal_name(name: str) -> str:
    """A name that a file can have on every system."""
    return ILLEGAL.sub("_", name)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_digest(path: Path) -> str:
    """Of a file, or of the names and contents of a folder's files."""
    if not path.is_dir():
        return file_digest(path)
    files = sorted(file for file in path.rglob("*") if file.is_file())
    return digest([(file.relative_to(path).as_posix(), file_digest(file)) for file in files])


def digest(*parts: Any) -> str:
    """A short fingerprint of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore or correct it.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object. Restore or correct it.")
    return value


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity, which other readers refuse, become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [finite(entry) for entry in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent, ensure_ascii=False)


def as_json_values(row: dict[str, Any]) -> dict[str, Any]:
    """A table's row as JSON would give it back. Its dates and decimals become text."""
    return json.loads(to_json(json.loads(json.dumps(row, default=str))))


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    stage = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        stage.write_bytes(content)
        _sync(stage)
        rename(stage, path)
    finally:
        stage.unlink(missing_ok=True)


def check_format(path: Path, found: Any, supported: int) -> None:
    if not isinstance(found, int) or found > supported:
        raise UserError(f"{path} has format version {found}; this lmexp reads up to {supported}. Upgrade it.")


def stage_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which takes `folder`'s place if the block succeeds."""
    stage = stage_of(folder)
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir(parents=True)
    try:
        yield stage
        publish(folder)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def publish(folder: Path) -> None:
    """Sync the stage of `folder` to disk and rename it into place."""
    stage = stage_of(folder)
    retired = folder.with_name(f".{folder.name}.old")
    for path in [*stage.rglob("*"), stage]:
        _sync(path)
    if folder.exists():
        shutil.rmtree(retired, ignore_errors=True)
        rename(folder, retired)
    rename(stage, folder)
    _sync(folder.parent)
    shutil.rmtree(retired, ignore_errors=True)


def discard(folder: Path) -> None:
    """Delete a folder without ever leaving half of it under its name."""
    shutil.rmtree(stage_of(folder), ignore_errors=True)
    shutil.rmtree(rename(folder, stage_of(folder)))


def share_bytes(file: Path, twin: Path) -> None:
    """If the two are equal, make `file` a hard link to `twin`. Neither may then be changed in place."""
    if file.samefile(twin) or not filecmp.cmp(file, twin, shallow=False):
        return
    link = stage_of(file)
    with suppress(OSError):  # not every file system has links
        link.hardlink_to(twin)
        link.replace(file)


def disk_usage(*places: Path) -> int:
    """The bytes in these files and folders. Links to one file count once."""
    files = (file for place in places for file in (place, *place.rglob("*")) if file.is_file())
    return sum({(stat.st_dev, stat.st_ino): stat.st_size for stat in map(Path.lstat, files)}.values())


def recover(parent: Path) -> None:
    """Clean up after a process that was killed while it wrote in `parent`."""
    for retired in parent.glob(".*.old"):
        folder = parent / retired.name[1:].removesuffix(".old")
        if folder.exists():
            shutil.rmtree(retired)
        else:
            rename(retired, folder)
    for stage in parent.glob(".*.partial"):
        if stage.is_dir():
            shutil.rmtree(stage)
        else:
            stage.unlink()


def rename(source: Path, target: Path) -> Path:
    """Replaces a file. On Windows a virus scanner or a reader that has one open holds this up for a moment."""
    if os.name == "nt":
        for pause in RENAME_PAUSES:
            with suppress(PermissionError):
                return source.replace(target)
            time.sleep(pause)
    return source.replace(target)


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder, and journals its entries by itself
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
