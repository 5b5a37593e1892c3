"""A sweep, as the process that launches its jobs knows it."""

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
    hub: dict[str, Any]
