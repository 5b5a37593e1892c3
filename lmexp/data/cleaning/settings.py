"""The keys of `data` that clean it. lmexp reads them itself, so that they work on a user's own source too."""

import inspect
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from lmexp.data.cleaning.filters import BUILT_IN, Filter, load_filter
from lmexp.data.readers.find import find_files, is_description
from lmexp.data.readers.text import TextData
from lmexp.runtime.files import digest, file_digest
from lmexp.tracking.user_code import code_fingerprints, names_in


@dataclass(frozen=True)
class Cleaning:
    dedup: Literal["none", "exact", "near"] | None = None
    filters: list[str] | str | None = None
    exclude: list[str] | str | None = None

    @property
    def dedups(self) -> bool:
        return self.dedup in ("exact", "near")

    @property
    def steps(self) -> list[str]:
        """Their names, in the order in which they act."""
        steps = list(self.functions)
        if self.excluded_files:
            steps.append("exclude")
        if self.dedups:
            steps.append("exact")
        if self.dedup == "near":
            steps.append("near")
        return steps

    @cached_property
    def functions(self) -> dict[str, Filter]:
        return {name: load_filter(name, "data.filters") for name in names_in(self.filters)}

    @cached_property
    def excluded_files(self) -> list[Path]:
        found = (find_files(path, "data.exclude", TextData.suffixes) for path in names_in(self.exclude))
        # In a folder, a README or a dataset's bookkeeping holds no questions.
        return [
            each.file for files in found for each in files if len(files) == 1 or not is_description(each.file)
        ]

    @cached_property
    def fingerprint(self) -> str:
        own_filters = [name for name in self.functions if name not in BUILT_IN]
        return digest(
            self.steps, code_fingerprints(own_filters), sorted(map(file_digest, self.excluded_files))
        )


def cleaning_keys(source_class: Any) -> list[str]:
    """A source whose constructor has an argument of the same name keeps that key for itself."""
    own = inspect.signature(source_class).parameters if callable(source_class) else {}
    return [key.name for key in fields(Cleaning) if key.name not in own]
