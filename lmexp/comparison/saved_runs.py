"""Run folders as a comparison reads them. One that is damaged is reported, and stops nothing."""

import glob
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lmexp.checks import UserError
from lmexp.tracking import older_runs, runs
from lmexp.tracking.inputs import Inputs
from lmexp.tracking.keys import KeyRoles, flatten, matches, override_key
from lmexp.tracking.metric import Metric

DEEPEST = 2  # outputs/ holds sweeps, and they hold runs
MACHINE = ("hardware", "compile")  # no part of an experiment, but people do compare them


@dataclass(eq=False)
class SavedRun:
    folder: Path
    config: dict[str, Any] = field(default_factory=dict)  # empty if the job failed before it began
    result: dict[str, Any] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it has no result to rank

    @classmethod
    def read(cls, folder: Path) -> "SavedRun":
        run = cls(folder)
        try:
            run.record = runs.read_record(folder) if runs.is_run(folder) else {}
            run.result = runs.read_result(folder)
            status = run.result.get("status")
            if run.record or status == "finished":
                run.config = runs.read_config(folder)
        except (UserError, OSError) as error:
            run.problem = f"unreadable: {error}"
            return run
        if run.diverged:
            run.problem = "diverged" + (f" by step {run.result['step']}" if "step" in run.result else "")
        elif status == "failed":
            run.problem = f"failed: {run.result.get('error')}"
        elif status == "interrupted":
            run.problem = "interrupted" + (f" at step {run.result['step']}" if "step" in run.result else "")
        elif status != "finished":
            run.problem = "unfinished: it is still running, or was killed"
        return run

    @property
    def task(self) -> str:
        return str(self.result.get("task") or self.values.get("task.name"))

    @property
    def diverged(self) -> bool:
        """As against a crash, which says nothing of its settings."""
        return older_runs.diverged(self.result)

    @property
    def crashed(self) -> bool:
        return bool(self.problem) and not self.diverged

    @property
    def seed(self) -> int:
        return self.config.get("seed", 0)

    @property
    def inputs(self) -> Inputs:
        return Inputs.from_record(self.config, self.record)

    @cached_property
    def roles(self) -> KeyRoles:
        return self.inputs.roles

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the content that it read, and of the user's code."""
        return self.record.get("fingerprints", {}) | self.record.get("code", {})

    def is_setting(self, key: str) -> bool:
        """Whether runs can be compared by this key."""
        return key != "seed" and (matches(key, MACHINE) or not self.roles.is_runtime(key))

    @property
    def headline(self) -> Metric | None:
        return runs.headline_of(self.result)

    @property
    def is_ranked(self) -> bool:
        return self.record.get("ranked", self.task not in older_runs.UNRANKED_TASKS)

    @cached_property
    def typed(self) -> dict[str, str]:
        """The overrides that the job was started with, by their keys."""
        words = self.record.get("overrides") or self.result.get("overrides") or []
        return {override_key(word): word for word in words}

    @cached_property
    def values(self) -> dict[str, Any]:
        """All that an override can name: config groups with their options, and dotted keys."""
        flat = dict(flatten(self.config))
        classes = {
            key.removesuffix("._target_"): str(name).rpartition(".")[2].lower()
            for key, name in flat.items()
            if key.endswith("._target_")
        }
        return classes | self.record.get("choices", {}) | flat

    @cached_property
    def numbers(self) -> dict[str, float]:
        """The result's finite numbers under dotted keys, such as domain_loss.code."""
        return {key: value for key, value in flatten(self.result) if is_number(value)}

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        rows = []
        with suppress(OSError):
            for line in (self.folder / "metrics.jsonl").read_bytes().splitlines():
                with suppress(ValueError):  # a kill can cut a line short
                    rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict)]

    def curve(self, x: str, y: str) -> list[tuple[float, float]]:
        return [(row[x], row[y]) for row in self.history if is_number(row.get(x)) and is_number(row.get(y))]

    def previews(self) -> list[dict[str, Any]]:
        """Those of training's last evaluation, or what task=generate wrote."""
        with suppress(OSError, ValueError):
            return json.loads((self.folder / "previews.json").read_bytes())
        return self.result.get("generations", [])


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def find_runs(places: Sequence[str]) -> list[SavedRun]:
    """The runs of each place: a run, a sweep, a folder of them, or a glob."""
    folders: dict[Path, Path] = {}
    for place in places:
        path = Path(place).expanduser()
        paths = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207
        if not paths:
            raise UserError(f"task.runs: there is no folder {place}. Check the path.")
        found = [folder for each in paths for folder in run_folders(each)]
        if not found:
            raise UserError(f"task.runs: {place} holds no run. Give the folder of a run or a sweep.")
        folders |= {folder.resolve(): folder.absolute() for folder in found}
    return [run for run in map(SavedRun.read, folders.values()) if run.is_ranked]


def run_folders(folder: Path, depth: int = DEEPEST) -> Iterator[Path]:
    if runs.is_run(folder) or (folder / "result.json").is_file():
        yield folder
    elif depth and folder.is_dir():
        for child in sorted(folder.iterdir()):
            if not child.name.startswith("."):
                yield from run_folders(child, depth - 1)
