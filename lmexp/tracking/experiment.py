"""Which parts of a config make an experiment, and how two differ."""

import re
from collections.abc import Iterator
from typing import Any

from lmexp.tracking.older_runs import ADDED_KEYS

# These change where, how fast or how visibly a job runs, but not its result.
RUNTIME_KEYS = (
    "hardware", "compile", "wandb", "hub", "resume", "plugins", "search",
    "log_interval", "previews", "save_interval", "keep_checkpoints", "save_dtype",
)  # fmt: skip
# Fingerprints of the content stand in for these, so that files may move.
LOCATIONS = re.compile(
    r"data\.(sources\..+\.)?(val_)?path|model\.path|tokenizer\.(path|chat_template)|init_weights|task\.(target|draft|baseline)"
)
# And for this, which changes nothing but the files that are read.
FILE_CHOICE = "data.splits"
EXTENSIBLE = ("wsd", "constant")  # schedules under which an extended run equals a straight one
LENGTH_KEYS = ("max_steps", "max_tokens", "epochs")


def flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def experiment_of(config: dict[str, Any]) -> dict[str, Any]:
    """Dotted keys and their values. One that is missing has the value that it had before it was added."""
    kept = {key: value for key, value in config.items() if key not in RUNTIME_KEYS}
    values = ADDED_KEYS | dict(flatten(kept))
    return {
        key: bool(value) if LOCATIONS.fullmatch(key) else value
        for key, value in values.items()
        if value is not None and key != FILE_CHOICE
    }


def changeable_keys(config: dict[str, Any]) -> tuple[str, ...]:
    """What `resume=` may change. Under these schedules a run goes back as far as the change reaches."""
    return (*LENGTH_KEYS, *("warmup_ratio", "min_warmup_steps") * (config.get("schedule") in EXTENSIBLE))


def differences(saved: dict[str, Any], config: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The saved and the new value of each key on which two experiments differ."""
    old, new = experiment_of(saved), experiment_of(config)
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
