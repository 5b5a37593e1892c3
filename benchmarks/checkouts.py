"""This checkout beside an earlier commit, each run as a user would."""

import io
import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "b0b61e7"


def unpack(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / commit, filter="data")
    return folder / commit


def user_environment(**variables: str) -> dict[str, str]:
    """Without what importing lmexp has set in this process."""
    own = "GOMP_SPINCOUNT", "KMP_BLOCKTIME"
    return {name: value for name, value in os.environ.items() if name not in own} | variables


def train(checkout: Path, folder: Path, *words: str, **variables: str) -> tuple[float, list[dict]]:
    """The seconds from start to end, and the result of each run."""
    place = f"hydra.{'sweep' if '-m' in words else 'run'}.dir={folder}"
    command, started = [sys.executable, checkout / "train.py", *words, place], time.perf_counter()
    subprocess.run(command, env=user_environment(**variables), stdout=subprocess.DEVNULL, check=True)
    seconds = time.perf_counter() - started
    return seconds, [json.loads(file.read_bytes()) for file in sorted(folder.rglob("result.json"))]
