"""Where a saved model came from: its run, the runs before that, and their data."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmexp.checks import UserError
from lmexp.components import targets_in
from lmexp.data.source import DataSource
from lmexp.models.formats.locate import locate
from lmexp.tracking import runs
from lmexp.tracking.older_runs import as_first_read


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


def saved_data(config: dict[str, Any]) -> dict[str, Any]:
    """A run's `data`. The run may come from someone else, so it must not make lmexp import or call what it likes."""
    node = config["data"]
    for target in (str(node.get("_target_")), *targets_in(node)):
        module, _, name = target.rpartition(".")
        found = getattr(sys.modules.get(module), name, None)
        if not (isinstance(found, type) and issubclass(found, DataSource)):
            raise UserError(f"The run's data came from {target}. Add plugins=[{module}], or choose data=….")
    return as_first_read(node)
