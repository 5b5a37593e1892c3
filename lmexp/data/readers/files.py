"""From a file, compressed or not, to text."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from backports import zstd

from lmexp.checks import UserError

DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
    ".zstd": zstd.open,
}
# Text shrinks about 3 to 30 times. Past both of these, a file is taken to unpack without end.
MAX_EXPANSION = 200
FREE_BYTES = 256_000_000


def suffix_of(path: Path) -> str:
    """The file's type, whatever it is compressed with."""
    return ".tar" if path.suffix.lower() == ".tgz" else _uncompressed(path).suffix.lower()


def name_of(path: Path) -> str:
    """The file's name without its type."""
    return path.stem if path.suffix.lower() == ".tgz" else _uncompressed(path).stem


def _uncompressed(path: Path) -> Path:
    return Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path


def check_encoding(encoding: str) -> None:
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise UserError(f"data.encoding: {encoding!r} is unknown. Try utf-8, cp1252 or utf-16.") from None


def check_expansion(path: Path, unpacked: int, packed: int) -> None:
    if unpacked > max(FREE_BYTES, MAX_EXPANSION * packed):
        raise UserError(
            f"{path} unpacks to more than the limit of {MAX_EXPANSION} times its size. "
            "If it really is data, unpack it yourself."
        )


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    with path.open("rb") as packed:
        yield io.BufferedReader(_Unpacked(path, decompress, packed), 1 << 16) if decompress else packed


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """The file as text with LF line ends. A byte-order mark outranks `encoding`."""
    try:
        with open_bytes(path) as raw:
            announced = json.detect_encoding(raw.read(4))
            raw.seek(0)
            yield io.TextIOWrapper(raw, encoding if announced == "utf-8" else announced)
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 10]
        raise UserError(
            f"{path} is not {error.encoding} text (near {near!r}). "
            "Save it as UTF-8, or for a file of data.path, name its encoding, as in data.encoding=cp1252. "
            "If it is binary data, convert it to text."
        ) from None


class _Unpacked(io.RawIOBase):
    """A compressed file that is refused once it has unpacked to too much."""

    def __init__(self, path: Path, decompress: Callable[[BinaryIO], Any], packed: BinaryIO) -> None:
        self.path, self.packed, self.stream = path, packed, decompress(packed)

    def readinto(self, buffer: Any) -> int:
        try:
            count = self.stream.readinto(buffer)
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise UserError(
                f"{self.path} is not a whole {self.path.suffix} file ({error}). Copy or compress it again."
            ) from None
        check_expansion(self.path, self.stream.tell(), self.packed.tell())
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.stream.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
