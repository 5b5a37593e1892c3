"""Commands for the user to copy."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

SCRIPT_FILES = ("train.py", "evaluate.py", "quantize.py")
PLAIN_VALUE = re.compile(r"[A-Za-z0-9_./@:-]+")
PLAIN_ON_WINDOWS = re.compile(r"[\w./:=\\-]+")


def short_path(path: Path) -> str:
    """With forward slashes, which Windows takes too and which no shell or override needs escaped."""
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()


def quoted(words: Iterable[str]) -> str:
    """For the shell. cmd and PowerShell agree on double quotes only."""
    if os.name != "nt":
        return shlex.join(words)
    return " ".join(
        word if PLAIN_ON_WINDOWS.fullmatch(word) else '"' + word.replace('"', '\\"') + '"' for word in words
    )


def override(key: str, *values: str) -> str:
    """Quoted for Hydra, then for the shell. Several values make a sweep."""
    return quoted([f"{key}={','.join(map(for_hydra, values))}"])


def for_hydra(value: str) -> str:
    if PLAIN_VALUE.fullmatch(value):
        return value
    mark = "'" if os.name == "nt" else '"'
    return mark + value.replace(mark, f"\\{mark}") + mark


def command(script: str, overrides: dict[str, str], plugins: Sequence[str] = ()) -> str:
    """Spelled as this job was started: from a checkout, with or without its environment active, or installed."""
    started = Path(sys.argv[0]).absolute()
    if started.name not in SCRIPT_FILES:
        program = [f"lmexp-{script}"]
    else:
        is_active = Path(shutil.which("python") or "") == Path(sys.executable)
        python = "python" if is_active else str(Path(short_path(Path(sys.executable))))
        program = [python, short_path(started.with_name(f"{script}.py"))]
    words = [quoted(program), *(override(key, value) for key, value in overrides.items())]
    if plugins:
        words.append(quoted([f"plugins=[{','.join(plugins)}]"]))
    return " ".join(words)
