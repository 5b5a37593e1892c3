"""What a job has left in its folder, and what it says to type next."""

import re
import shlex
from pathlib import Path


def weights(folder, name="final"):
    return (folder / name / "model.safetensors").read_bytes()


def losses(outcome):
    return [(row["step"], row.get("train_loss"), row.get("val_loss")) for row in outcome.metrics]


def follow(script, outcome, label, *more):
    """Runs the command that the sweep printed after `label`."""
    _, program, *words = shlex.split(re.search(rf"^  {label} +(.*)$", outcome.out, re.M)[1])
    return script(Path(program).stem, *words, *more, folder=False)
