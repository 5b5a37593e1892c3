"""The time from typing `python train.py` to its first training step, with warm caches, beside importing torch."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import parser, report

TRAIN = Path(__file__).parents[1] / "train.py"
# What the job prints just before validating the untrained model, and just after its first step.
MARKS = {"to the start-up summary": "  steps ", "to the end of step 1": "step 1/"}


def importing() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    return time.perf_counter() - started


def training() -> dict[str, float]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        started, seconds = time.perf_counter(), {}
        with subprocess.Popen([sys.executable, TRAIN], cwd=folder, stdout=subprocess.PIPE, text=True) as job:
            for name, mark in MARKS.items():
                next(line for line in job.stdout if line.startswith(mark))
                seconds[name] = time.perf_counter() - started
            job.kill()
    return seconds


if __name__ == "__main__":
    rounds = [
        {"import torch": importing()} | training() for _ in range(parser(__doc__, 5).parse_args().rounds + 1)
    ]
    report({name: [each[name] for each in rounds[1:]] for name in rounds[0]}, peer="import torch")
