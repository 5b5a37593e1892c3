"""From `data.path` to files, and from a file to text."""

import codecs
import glob
import gzip
import io
import json
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from lmexp.checks import UserError
from lmexp.runtime.hub import download
from lmexp.tracking import console

HUB_PREFIX = "hf://datasets/"


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def name_of(path: Path) -> str:
    """The file's name without its type."""
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def fetch(path: str) -> Path:
    """`path` on this machine. `hf://datasets/owner/name[@revision]/part` is downloaded first."""
    if not path.startswith(HUB_PREFIX):
        return Path(path).expanduser()
    parts = path.removeprefix(HUB_PREFIX).strip("/").split("/")
    inside = "/".join(parts[2:])
    patterns = [inside, inside.replace("**/", ""), f"{inside}/*"] if inside else ["*"]
    return download("/".join(parts[:2]), patterns, repo_type="dataset") / inside


def find_files(path: str, key: str, suffixes: Collection[str]) -> list[Path]:
    """The files that a file, folder or glob names, sorted. A folder gives those of a known type."""
    local = fetch(path)
    if local.is_file():
        return [local]
    if local.is_dir():
        inside = (file for file in sorted(local.rglob("*")) if file.is_file())
        # `~$x.csv` is the lock file of an open spreadsheet.
        visible = [
            f for f in inside if not any(p.startswith((".", "~$")) for p in f.relative_to(local).parts)
        ]
        files = [file for file in visible if suffix_of(file) in suffixes]
        if not files:
            raise UserError(
                f"{key}: {path} holds no {', '.join(sorted(suffixes))} file. Name other files with a glob."
            )
        if others := [file for file in visible if suffix_of(file) not in suffixes]:
            console.warn(f"{key}: ignoring {len(others)} file(s) of another type, such as {others[0]}.")
        return files
    matches = sorted(map(Path, glob.glob(str(local), recursive=True)))  # noqa: PTH207  (may be absolute)
    if files := [file for file in matches if file.is_file()]:
        return files
    raise UserError(f"{key}: no file, folder or glob match at {path}. Check the path.")


def check_encoding(encoding: str) -> None:
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise UserError(f"data.encoding: {encoding!r} is unknown. Try utf-8, cp1252 or utf-16.") from None


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """The file as text with LF line ends. A byte-order mark outranks `encoding`."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            announced = json.detect_encoding(raw.read(4))
            raw.seek(0)
            yield io.TextIOWrapper(raw, encoding if announced == "utf-8" else announced)
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 10]
        raise UserError(
            f"{path} is not {error.encoding} text (near {near!r}). "
            "Name its encoding, as in data.encoding=cp1252, or save it as UTF-8."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}). Copy or compress it again.") from None
