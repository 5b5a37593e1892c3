"""zip and tar archives. Each is unpacked into the cache once, and then read as a folder."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from lmexp.checks import UserError
from lmexp.data.readers.files import check_expansion, open_bytes, suffix_of
from lmexp.data.store.cache import cached
from lmexp.runtime.files import digest, file_digest, legal_name

ARCHIVE_SUFFIXES = (".zip", ".tar")
MAX_MEMBERS = 1_000_000
ENTRY_BYTES = 4096  # that even an empty file takes on a disk

Member = tuple[str, int, IO[bytes]]  # name, size, content


def unpacked(archive: Path) -> Path:
    """A folder with the archive's name, so that a message about a file in it names both."""
    content = file_digest(archive)

    def build(stage: Path) -> None:
        try:
            _unpack(archive, stage / archive.name)
        except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
            raise UserError(
                f"{archive} cannot be unpacked ({error}). Make it again, or unpack it yourself."
            ) from None
        if file_digest(archive) != content:
            raise UserError(f"{archive} changed while it was read. Start again once it is complete.")

    return cached("archives", digest(archive.name, content), build) / archive.name


def _unpack(archive: Path, folder: Path) -> None:
    folder.mkdir()
    members = _zip_members(archive) if suffix_of(archive) == ".zip" else _tar_members(archive)
    total, packed = 0, archive.stat().st_size
    for count, (name, size, content) in enumerate(members, start=1):
        total += max(size, ENTRY_BYTES)
        check_expansion(archive, total, packed)
        if count > MAX_MEMBERS:
            raise UserError(f"{archive} holds more than the limit of {MAX_MEMBERS:,} files. Use JSON Lines.")
        parts = [part for part in PurePosixPath(name.replace("\\", "/")).parts if part.strip("/.")]
        if not parts or any(part.startswith(".") for part in parts):
            continue
        target = folder.joinpath(*map(legal_name, parts))
        if target.exists():
            raise UserError(f"{archive} holds two files named {name}. Make it again with one.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(content, file)


def _zip_members(archive: Path) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as opened:
        check_expansion(archive, sum(entry.file_size for entry in opened.infolist()), archive.stat().st_size)
        for entry in opened.infolist():
            if not entry.is_dir():
                with opened.open(entry) as content:
                    yield entry.filename, entry.file_size, content


def _tar_members(archive: Path) -> Iterator[Member]:
    """Plain files only. A link could lead anywhere."""
    with open_bytes(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as opened:
        for entry in opened:
            if entry.isfile() and (content := opened.extractfile(entry)):
                yield entry.name, entry.size, content
