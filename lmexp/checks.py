"""The errors that a user can act on, and the ranges that config values are checked against."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Annotated, Any

from pydantic import Field

# Far beyond any real model. A config past these is a mistake, and building it would take all memory.
MAX_VOCAB_SIZE = 2_000_000
MAX_LAYERS = 1_000
MAX_WIDTH = 1_000_000


class UserError(ValueError):
    """A fault in the input or the machine. The scripts print its message without a traceback."""


class ProcessError(UserError):
    """One that struck only this process of a torchrun job, which must exit to release the others."""


class Diverged(UserError):
    """Training ended in numbers that are not finite. Unlike a crash, that is a result of its settings."""


class RewardFailed(UserError):
    """The user's reward raised an error or gave no number. The weights are sound, so the run is saved first."""


class Interrupted(KeyboardInterrupt):
    """Training stopped at a signal's request, after saving."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)  # so that it survives pickling by a launcher
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number


def listed(value: Any) -> list[Any]:
    """Of a setting that takes one value, a list of them, or null."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


def first_line(error: object) -> str:
    """Of another library's error, to quote it within a message."""
    return str(error).strip().partition("\n")[0][:300].rstrip(".")


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UserError(f"{purpose} needs {missing[0]}. {how_to_install(extra)}")


def how_to_install(extra: str) -> str:
    return f'Install it with: pip install "lmexp[{extra}]"'


def check_limit(key: str, value: int, limit: int) -> None:
    if value > limit:
        raise UserError(f"{key}={value} is above the limit of {limit:,}. Lower it.")


def suggestion(key: str, known: list[str]) -> str:
    """The end of a message about an unknown key."""
    similar = difflib.get_close_matches(key, known, n=1, cutoff=0.7)
    close = similar or [name for name in known if name.endswith(f".{key}")]
    return f" Did you mean {close[0]}?" if close else ""


Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
