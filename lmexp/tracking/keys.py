"""Dotted config keys, and what each one means for a run's result."""

import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields
from functools import cache
from typing import Any

# These sections say how a job is launched and watched. They belong to no component of the experiment.
RUNTIME_SECTIONS = ("hardware", "wandb", "hub", "resume", "plugins", "search")
# An unfinished run may continue with other values of these, but a finished result belongs to its own.
ROUNDING_KEYS = ("hardware.precision", "save_dtype")
LENGTH_KEYS = ("max_steps", "max_tokens", "max_bytes", "epochs")
EXTENSIBLE = ("wsd", "constant")  # schedules under which an extended run equals a straight one
WARMUP_KEYS = ("warmup_ratio", "min_warmup_steps")


@dataclass(frozen=True)
class KeyRoles:
    """The keys that are not plain settings. A component lists its own in class attributes of these names."""

    file_keys: tuple[str, ...] = ()  # name files that it reads; their content counts, and not their path
    location_keys: tuple[str, ...] = ()  # the same, but the component fingerprints the content itself
    runtime_keys: tuple[str, ...] = ()  # do not change the result
    measuring_keys: tuple[str, ...] = ()  # change what the metrics measure, and not only the model
    code_keys: tuple[str, ...] = ()  # name classes or functions, whose files count as the run's code

    @classmethod
    def declared_by(cls, component: Any, prefix: str = "") -> "KeyRoles":
        """Collect what a class and its base classes declare."""
        owners = getattr(component, "__mro__", [])
        roles = {}
        for role in fields(cls):
            keys = [key for owner in owners for key in vars(owner).get(role.name, ())]
            roles[role.name] = tuple(prefix + key for key in keys)
        return cls(**roles)

    def __or__(self, other: "KeyRoles") -> "KeyRoles":
        pairs = zip(astuple(self), astuple(other), strict=True)
        return KeyRoles(*(ours + theirs for ours, theirs in pairs))

    def is_location(self, key: str) -> bool:
        return matches(key, (*self.file_keys, *self.location_keys))

    def is_runtime(self, key: str) -> bool:
        return matches(key, (*RUNTIME_SECTIONS, *self.runtime_keys))


def matches(key: str, patterns: tuple[str, ...]) -> bool:
    """Whether the key is one of the patterns or lies inside one. A * stands for any name."""
    # The roles of a saved run are lists, as run.json has them.
    return bool(patterns and _compile(tuple(patterns)).match(key))


@cache
def _compile(patterns: tuple[str, ...]) -> re.Pattern[str]:
    choices = "|".join(re.escape(pattern).replace(r"\*", ".+") for pattern in patterns)
    return re.compile(rf"({choices})(\.|$)")


def flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def changeable_keys(config: dict[str, Any]) -> tuple[str, ...]:
    """What `resume=` may change. Under an extensible schedule, a run goes back as far as the change reaches."""
    if config.get("schedule") in EXTENSIBLE:
        return LENGTH_KEYS + WARMUP_KEYS
    return LENGTH_KEYS


def override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
