"""Where a saved model came from: its run, the runs before that, and their data."""

import itertools
import pkgutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lmexp.checks import UserError
from lmexp.components import targets_in
from lmexp.data.cleaning.settings import cleaning_keys
from lmexp.data.mixture import build_data, text_sources
from lmexp.data.records import Record
from lmexp.data.source import DataSource
from lmexp.data.tokens import TokenData
from lmexp.models.formats.folder import load_tokenizer
from lmexp.models.formats.locate import locate
from lmexp.tracking import runs
from lmexp.tracking.comparability import OWN_ANSWERS
from lmexp.tracking.inputs import module_of
from lmexp.tracking.keys import flatten
from lmexp.tracking.older_runs import as_first_read
from lmexp.tracking.user_code import names_in

SAMPLED_ROWS = 100


def run_of(path: str) -> Path | None:
    """The run that made the model, if it is still in one."""
    if not Path(path).expanduser().is_dir():
        return None
    folder = locate(path).absolute().parent
    return folder if runs.is_run(folder) else None


def trainings_behind(path: str) -> Iterator[Path]:
    """The training runs on this disk that went into the model, the latest first."""
    visited = set()
    while (run := run_of(path)) and run not in visited:
        visited.add(run)
        if (run / "best").exists():
            yield run
        path = runs.read_config(run)["model"].get("path")
        if not path:
            return


def saved_data(config: dict[str, Any], trusted: Collection[str] = ()) -> dict[str, Any]:
    """A run's `data`. The run may come from someone else, so it must not make lmexp import or call what it likes.

    The user's own filters stay only if their modules are `trusted`. They never act on the validation split.
    """
    node = config["data"]
    for target in (str(node.get("_target_")), *targets_in(node)):
        module, _, name = target.rpartition(".")
        found = getattr(sys.modules.get(module), name, None)
        if not (isinstance(found, type) and issubclass(found, DataSource)):
            raise UserError(f"The run's data came from {target}. Add plugins=[{module}], or choose data=….")
    return as_first_read(_without_own_filters(node, trusted))


def trained_on_prompts_alone(run: Path, trusted: Collection[str] = ()) -> bool:
    """Whether the model wrote its own answers, and the data gives no text to measure a loss on."""
    config = runs.read_config(run)
    if not runs.read_record(run).get("measured_on", {}).get(OWN_ANSWERS):
        return False
    source = build_data(saved_data(config, trusted))
    if source.kind != "chat" or isinstance(source, TokenData):
        return False
    if not load_tokenizer(run).chat_template:
        return True
    try:
        firsts = [itertools.islice(each.records(), SAMPLED_ROWS) for each in text_sources(source)]
        return not all(any(isinstance(item, Record) for item in items) for items in firsts)
    except UserError:  # such as a table without a column of answers
        return True


def own_filter_modules(node: dict[str, Any]) -> list[str]:
    names = [
        name
        for key, value in flatten(node)
        if key.rpartition(".")[2] == "filters"
        for name in names_in(value)
    ]
    return [module_of(name) for name in names if module_of(name)]


def _without_own_filters(node: dict[str, Any], trusted: Collection[str]) -> dict[str, Any]:
    kept = {
        key: _without_own_filters(value, trusted) if isinstance(value, dict) else value
        for key, value in node.items()
    }
    source_class = pkgutil.resolve_name(node["_target_"]) if "_target_" in node else None
    if isinstance(node.get("filters"), list | str) and "filters" in cleaning_keys(source_class):
        kept["filters"] = [name for name in names_in(node["filters"]) if module_of(name) in ("", *trusted)]
    return kept
