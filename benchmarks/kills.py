"""Kill training with SIGKILL at random moments, continue it each time, and compare with a straight run.

Each attempt is a fork of a process that has imported torch already, so that time goes into training.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch._dynamo
import torch.distributed.checkpoint  # noqa: F401

import lmexp.cli.job  # noqa: F401
from lmexp import cli

JOB = [
    "hardware=cpu", "size.dim=32", "size.num_layers=2", "size.chunk_size=16", "tokenizer.vocab_size=400",
    "seq_len=96", "batch_size=4", "hardware.micro_batch_tokens=192", "data.max_documents=60", "dropout=0.1",
    "log_interval=1", "eval_interval=4", "save_interval=3", "eval_max_tokens=400", "previews=[]",
    "wandb.mode=disabled",
]  # fmt: skip
CASES = [
    ["task=pretrain", "model=xonelm", "optimizer=luminav"],
    ["task=sft", "model=llama", "optimizer=adamw"],
    ["task=pretrain", "model=llama", "optimizer=adamw"],
    ["task=sft", "model=xonelm", "optimizer=luminav"],
]
STEPS_PER_KILL = 6


def start(arguments: list[str], folder: Path) -> multiprocessing.Process:
    def train() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.argv = ["train.py", *arguments, f"hydra.run.dir={folder}"]
        cli.train()

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    return process


def finish(arguments: list[str], folder: Path) -> tuple[bytes, bytes, list[tuple]]:
    """The final and the best weights, and the logged losses."""
    process = start(arguments, folder)
    process.join()
    if process.exitcode:
        sys.exit(f"The run in {folder} failed.")
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    final, best = ((folder / name / "model.safetensors").read_bytes() for name in ("final", "best"))
    return final, best, [(row["step"], row.get("train_loss"), row.get("val_loss")) for row in rows]


def is_saving(folder: Path) -> bool:
    return any(
        path.is_dir() for place in (folder, folder / "checkpoints") for path in place.glob(".*.partial")
    )


def logged_steps(folder: Path) -> int:
    file = folder / "metrics.jsonl"
    return file.read_bytes().count(b"\n") if file.exists() else 0


def kill_once(arguments: list[str], folder: Path, chance: random.Random, in_a_save: bool) -> bool:
    """Whether it struck while a folder was being written."""
    goal = logged_steps(folder) + chance.randint(1, STEPS_PER_KILL - 2)
    process = start(arguments, folder)
    while process.is_alive() and (logged_steps(folder) < goal or (in_a_save and not is_saving(folder))):
        time.sleep(0.001)
    time.sleep(chance.uniform(0, 0.01 if in_a_save else 0.04))
    process.kill()
    process.join()
    if process.exitcode != -9:
        sys.exit(f"The run in {folder} ended with {process.exitcode} before it could be killed.")
    return is_saving(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="in all, shared among the four cases")
    kills, chance, identical = parser.parse_args().kills, random.Random(0), True
    for index, case in enumerate(CASES):
        count = len(range(index, kills, len(CASES)))
        arguments = [*JOB, *case, f"max_steps={STEPS_PER_KILL * (count + 3)}"]
        with tempfile.TemporaryDirectory() as root:
            expected, killed = finish(arguments, Path(root, "straight")), Path(root, "killed")
            saving = sum(kill_once(arguments, killed, chance, in_a_save=n % 2 == 0) for n in range(count))
            same = finish(arguments, killed) == expected
        identical &= same
        print(
            f"{' '.join(case)}: {count} kills, {saving} during a save: {'identical' if same else 'DIFFERENT'}",
            flush=True,
        )
    sys.exit(not identical)


if __name__ == "__main__":
    main()
