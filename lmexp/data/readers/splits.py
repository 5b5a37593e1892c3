"""What each file of a published data set is for, by its name."""

import re
from pathlib import Path
from typing import Literal

from lmexp.data.readers.files import name_of
from lmexp.data.readers.find import Found, is_description

Use = Literal["train", "validation", "test", "description"]
SPLIT_WORDS: dict[str, Use] = {
    "train": "train", "training": "train",
    "validation": "validation", "valid": "validation", "val": "validation", "dev": "validation", "eval": "validation",
    "test": "test", "testing": "test",
}  # fmt: skip


def by_use(found: list[Found]) -> dict[Use, list[Path]]:
    """A split's name must be a file's or folder's whole name, apart from numbers.

    Where one file is marked for training, a word of the name is enough, as in stories_valid.txt.
    """
    has_training = any(_split_of(each.inside, whole_name=False) == "train" for each in found)
    files: dict[Use, list[Path]] = {"train": [], "validation": [], "test": [], "description": []}
    for file, inside in found:
        if inside is not None and is_description(file):
            files["description"].append(file)
        else:
            files[_split_of(inside, whole_name=not has_training) or "train"].append(file)
    return files


def _split_of(inside: Path | None, whole_name: bool) -> Use | None:
    """A folder's name comes before those in it, as in train/blood_test.txt."""
    if inside is None:
        return None
    for part in (*inside.parent.parts, inside.name):
        words = [word for word in re.findall(r"[a-z]+", name_of(Path(part)).lower()) if word != "of"]
        uses = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
        if len(uses) == 1 and (len(words) == 1 or not whole_name):
            return uses.pop()
    return None
