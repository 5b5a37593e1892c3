"""From the entries of `benchmarks=[…]` to their questions."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lmexp.checks import UserError, require_extra
from lmexp.data.readers.files import check_encoding, name_of, suffix_of
from lmexp.data.readers.find import find_files
from lmexp.data.readers.questions import read_questions
from lmexp.data.readers.tables import TABLE_SUFFIXES
from lmexp.evaluation.benchmarks.own_questions import OwnQuestions
from lmexp.evaluation.benchmarks.suite import Suite


def load_suites(
    entries: Sequence[str],
    shots: int | None = None,
    samples: int | None = None,
    reading: dict[str, Any] | None = None,
) -> list[Suite]:
    """An entry is a name or a YAML file of lm-eval's, or a path of questions. `reading` has `encoding` and `fields`."""
    suites = [suite for entry in entries for suite in _load(entry, shots, samples, reading or {})]
    names = [suite.name for suite in suites]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"benchmarks: two are named {twice[0]}. Drop one, or rename its file.")
    return suites


def _load(entry: str, shots: int | None, samples: int | None, reading: dict[str, Any]) -> Iterator[Suite]:
    is_path = len(Path(entry).parts) > 1 or suffix_of(Path(entry)) in TABLE_SUFFIXES or Path(entry).is_file()
    if is_path and not entry.endswith(".yaml"):
        encoding = reading.get("encoding") or "utf-8"
        check_encoding(encoding)
        for file, _ in find_files(entry, "benchmarks", TABLE_SUFFIXES):
            questions = read_questions(file, encoding, reading.get("fields"))
            yield OwnQuestions(name_of(file), questions, shots or 0, samples)
        return
    require_extra("benchmarks", f"The benchmark {entry}", "lm_eval")
    from lmexp.evaluation.benchmarks.harness import HarnessSuite

    yield HarnessSuite(entry, shots, samples)
