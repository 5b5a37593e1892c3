"""How a job was started."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Launch:
    script: str
    overrides: list[str] = field(default_factory=list)
    choices: dict[str, str | None] = field(default_factory=dict)  # the option of each config group
    sweep: str | None = None  # its folder's name
    config_dir: str | None = None  # as --config-dir named it
