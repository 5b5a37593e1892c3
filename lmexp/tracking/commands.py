"""Commands for the user to copy."""

import re
import shlex
import shutil
import sys
from pathlib import Path

SCRIPT_FILES = ("train.py", "evaluate.py", "quantize.py")
PLAIN_VALUE = re.compile(r"[A-Za-z0-9_./@-]+")


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def override(key: str, value: str) -> str:
    """Quoted for Hydra, then for the shell."""
    escaped = value.replace('"', '\\"')
    return shlex.quote(f"{key}={value}" if PLAIN_VALUE.fullmatch(value) else f'{key}="{escaped}"')


def command(script: str, overrides: dict[str, str]) -> str:
    """Spelled as this job was started: from a checkout, with or without its environment active, or installed."""
    started = Path(sys.argv[0]).absolute()
    if started.name not in SCRIPT_FILES:
        program = [f"lmexp-{script}"]
    else:
        python = "python" if shutil.which("python") == sys.executable else short_path(Path(sys.executable))
        program = [python, short_path(started.with_name(f"{script}.py"))]
    return " ".join([shlex.join(program), *(override(key, value) for key, value in overrides.items())])
