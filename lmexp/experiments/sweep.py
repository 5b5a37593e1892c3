"""A sweep, as the process that launches its jobs knows it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Ending = Literal["finished", "failed", "stopped"]  # unless it was stopped, every job had its turn


@dataclass(frozen=True)
class Sweep:
    folder: Path
    script: str
    overrides: list[str]  # as typed, with their lists of values
    launch_words: list[str]  # the rest of the command line, such as -m and the launcher
    is_grid: bool  # whether Hydra's own sweeper runs it, or another such as Optuna's
    hub: dict[str, Any]


@dataclass(frozen=True)
class SearchSweep(Sweep):
    """With what a search needs to choose its runs."""

    swept: dict[str, list[str]]  # for each key that was given a list of values, an override for each value
    config_of: Callable[[Sequence[str]], dict[str, Any]]  # the config of a job with these further overrides
