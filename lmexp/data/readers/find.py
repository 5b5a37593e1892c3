"""From a path to files: a file, a folder, a glob, an archive, or a data set on the Hub."""

import glob
import itertools
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lmexp.checks import UserError
from lmexp.data.readers.archives import ARCHIVE_SUFFIXES, unpacked
from lmexp.data.readers.files import suffix_of
from lmexp.runtime.hub import NoSuchRevision, download
from lmexp.tracking import console

HUB_PREFIX = "hf://datasets/"
CONVERTED = "refs/convert/parquet"
HUB_ADDRESS = re.compile(
    rf"{HUB_PREFIX}(?P<name>[^/@]+/[^/@]+)(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?(/(?P<inside>.+))?"
)
DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|copying|citation)([._-][\w.-]*)?|dataset_(infos?|dict)\.json", re.IGNORECASE
)
BOOKKEEPING = re.compile(r"state\.json|cache-.*\.arrow")  # in a folder that save_to_disk wrote
# `~$x.csv` is the lock file of an open spreadsheet.
HIDDEN = (".", "~$", "__MACOSX")
WILDCARD = re.compile(r"[*?[]")


class Found(NamedTuple):
    file: Path
    inside: Path | None  # its path within the folder, glob or archive; None if it was named itself


def fetch(path: str) -> Path:
    """`path` on this machine. `hf://datasets/owner/name[@revision]/part` is downloaded first."""
    if not path.startswith(HUB_PREFIX):
        return Path(path).expanduser()
    address = HUB_ADDRESS.fullmatch(path.replace("%2F", "/").rstrip("/"))
    if not address:
        raise UserError(
            f"{path} is not a data set's address. Write {HUB_PREFIX}owner/name[@revision][/path]."
        )
    name, revision, inside = address["name"], address["revision"], address["inside"] or ""
    patterns = [inside, inside.replace("**/", ""), f"{inside}/*"] if inside else ["*"]
    revision = CONVERTED if revision == "~parquet" else revision
    folder = download(f"{name}@{revision}" if revision else name, patterns, repo_type="dataset")
    if not revision and not _holds_data(folder / inside):
        with suppress(NoSuchRevision):  # it is made by a script, and the Hub keeps what that gave
            folder = download(f"{name}@{CONVERTED}", patterns, repo_type="dataset")
            subsets = sorted(each.name for each in folder.glob("[!.]*/"))
            if not inside and len(subsets) > 1:
                raise UserError(
                    f"{path} has the subsets {', '.join(subsets[:8])}. Name one: {path}/{subsets[0]}"
                )
    return folder / inside


def _holds_data(place: Path) -> bool:
    """Anything besides a loading script and its description."""
    files = place.rglob("[!.]*") if place.is_dir() else map(Path, glob.glob(str(place), recursive=True))  # noqa: PTH207
    return any(file.is_file() and file.suffix != ".py" and not is_description(file) for file in files)


def find_files(path: str, key: str, suffixes: Collection[str]) -> list[Found]:
    """Sorted. A folder or an archive gives its files of a known type."""
    local = fetch(path)
    if local.is_dir():
        found = _in_folder(local, key, suffixes)
    elif local.is_file():
        found = _in_archive(local, Path(), key, suffixes) if _is_archive(local) else [Found(local, None)]
    else:
        found = list(_matches(local, key, suffixes))
        if not found:
            raise UserError(f"{key}: no file, folder or glob match at {path}. Check the path.")
    if not found:
        raise UserError(
            f"{key}: {path} holds no {', '.join(sorted(suffixes))} file. Name other files with a glob."
        )
    return found


def is_description(file: Path) -> bool:
    if BOOKKEEPING.fullmatch(file.name):
        return file.with_name("dataset_info.json").exists()
    is_prose = file.suffix.lower() in ("", ".md", ".txt", ".rst", ".cff") or file.name.startswith("dataset_")
    return is_prose and bool(DESCRIPTION.fullmatch(file.name))


def _is_archive(file: Path) -> bool:
    return suffix_of(file) in ARCHIVE_SUFFIXES


def _in_folder(folder: Path, key: str, suffixes: Collection[str], unpack: bool = True) -> list[Found]:
    files = sorted(_walk(folder, key))
    found = [Found(file, file.relative_to(folder)) for file in files if suffix_of(file) in suffixes]
    others = [file for file in files if suffix_of(file) not in suffixes]
    # An archive beside other data is often that data again, so it is read only where a README is all there is.
    if unpack and all(is_description(each.file) for each in found):
        for archive in filter(_is_archive, list(others)):
            found += _in_archive(archive, archive.relative_to(folder), key, suffixes)
            others.remove(archive)
    if found and others:
        console.warn(f"{key}: ignoring {len(others)} file(s) of another type, such as {others[0]}.")
    return found


def _in_archive(archive: Path, inside: Path, key: str, suffixes: Collection[str]) -> list[Found]:
    folder = unpacked(archive)
    members = _in_folder(folder, key, suffixes, unpack=False)
    return [Found(member.file, inside / member.file.relative_to(folder)) for member in members]


def _walk(folder: Path, key: str) -> Iterator[Path]:
    """Through links to folders too, but through each folder once."""
    seen = set()
    for root, folders, names in os.walk(folder, followlinks=True, onerror=_raise):
        if os.path.realpath(root) in seen:
            folders.clear()
            continue
        seen.add(os.path.realpath(root))
        visible = (name for name in folders if not name.startswith(HIDDEN))
        folders[:] = sorted(visible, key=lambda name: (Path(root, name).is_symlink(), name))
        for file in (Path(root, name) for name in names if not name.startswith(HIDDEN)):
            if file.is_file():
                yield file
            elif file.is_symlink():
                console.warn(f"{key}: {file} is a link that leads to no file.")


def _raise(error: OSError) -> None:
    raise error


def _matches(pattern: Path, key: str, suffixes: Collection[str]) -> Iterator[Found]:
    root = Path(*itertools.takewhile(lambda part: not WILDCARD.search(part), pattern.parts))
    seen = set()
    for file in sorted(map(Path, glob.glob(str(pattern), recursive=True))):  # noqa: PTH207  (may be absolute)
        place = file.parent.resolve() / file.name  # ** follows links to folders, even in a circle
        if not file.is_file() or place in seen or "__MACOSX" in file.parts:
            continue
        seen.add(place)
        inside = file.relative_to(root)
        if _is_archive(file):
            yield from _in_archive(file, inside, key, suffixes)
        else:
            yield Found(file, inside)
