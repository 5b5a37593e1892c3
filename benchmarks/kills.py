"""Kill training with SIGKILL at random moments, continue it each time, and compare with a straight run.

Each attempt is a fork of a process that has imported torch already, so that time goes into training.
"""

import argparse
import glob
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

import lmexp.cli.job  # noqa: F401  (before torch, which reads the settings for OpenMP that it makes)

# isort: split
import torch._dynamo
import torch.distributed.checkpoint  # noqa: F401

from lmexp import cli

JOB = [
    "hardware=cpu", "size.dim=32", "size.num_layers=2", "size.chunk_size=16", "tokenizer.vocab_size=400",
    "seq_len=96", "batch_size=4", "hardware.micro_batch_tokens=192", "dropout=0.1", "log_interval=1",
    "eval_interval=4", "save_interval=3", "eval_max_tokens=400", "previews=[]", "wandb.mode=disabled",
]  # fmt: skip
FEW = "data.max_documents=60"
FROM_BASE = "model=pretrained model.path=base"
MIXTURE = "data=mix data.sources={sums:{path:sums.jsonl,weight:1},words:{path:words.jsonl,weight:3}}"
SHORT = "task.max_new_tokens=4 task.eval_prompts=4"
ANSWERING = f"data.path=sums.jsonl {SHORT}"
ON_TEXT = f"model=llama {FEW} {SHORT}"
CASES = {
    "XoneLM, LuminaV": f"task=pretrain model=xonelm optimizer=luminav {FEW}",
    "Llama, AdamW": f"task=pretrain model=llama optimizer=adamw {FEW}",
    "Muon and wsd, without dropout": f"model=xonelm optimizer=muon schedule=wsd decay_ratio=0.5 dropout=0 {FEW}",
    "fine-tuning with NEFTune": f"task=sft model=xonelm optimizer=luminav {FEW}",
    "a mixture": f"task=sft model=llama optimizer=adamw {MIXTURE}",
    "an adapter": f"task=sft {FROM_BASE} adapter=lora adapter.dropout=0.1 {FEW}",
    "DPO": f"task=dpo {FROM_BASE} data.path=pairs.jsonl lr=1e-3",
    "GRPO": f"task=grpo {FROM_BASE} {ANSWERING} task.rewards=__main__.length task.beta=0.1 task.group_size=3 lr=1e-3",
    "on-policy distilling": f"task=distill task.on_policy=true task.target=base {ON_TEXT}",
    "a contest": f"-m search=contest search.tune=[lr] search.max_seeds=3 model=llama optimizer=muon,adamw {FEW}",
}
STEPS_PER_KILL = 6
LOGGED = ("train_loss", "val_loss", "val_kl", "train_reward", "val_reward")
TIMED = ("seconds", "seconds_interval")


def length(prediction: str, reference: str, prompt: str) -> float:
    return len(prediction)


def write_inputs() -> None:
    numbers = range(40)
    files = {
        "sums": [{"prompt": f"What is {n} + {n}?", "completion": f"It is {2 * n}."} for n in numbers],
        "words": [{"prompt": f"Say la {n} times.", "completion": "la " * (n % 9 + 1)} for n in numbers],
        "pairs": [
            {"prompt": f"What follows {n}?", "chosen": f"{n + 1}.", "rejected": f"{n}!"} for n in numbers
        ],
    }
    for name, rows in files.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    finish([*JOB, "model=llama", FEW, "max_steps=4"], Path("base"))


def start(arguments: list[str], folder: Path) -> multiprocessing.Process:
    def train() -> None:
        os.setsid()  # so that a kill reaches a contest's workers too
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        place = "hydra.sweep.dir" if "-m" in arguments else "hydra.run.dir"
        sys.argv = ["train.py", *arguments, f"{place}={folder}"]
        cli.train()

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    return process


def finish(arguments: list[str], folder: Path) -> dict[Path, object]:
    """The final and the best weights and the logged losses of each run, and a contest's verdict."""
    process = start(arguments, folder)
    process.join()
    if process.exitcode:
        sys.exit(f"{' '.join(arguments)} failed.")
    found: dict[Path, object] = {}
    for log in folder.rglob("metrics.jsonl"):
        rows = map(json.loads, log.read_text().splitlines())
        found[log] = [(row["step"], *map(row.get, LOGGED)) for row in rows]
        for name in "final", "best":
            [weights] = (log.parent / name).glob("*.safetensors")
            found[weights] = weights.read_bytes()
    for verdict in folder.glob("verdict.json"):
        found[verdict] = json.loads(verdict.read_bytes(), object_hook=without_times)
    return {file.relative_to(folder): content for file, content in found.items()}


def without_times(entry: dict) -> dict:
    return {key: value for key, value in entry.items() if key not in TIMED}


def in_runs(folder: Path, pattern: str) -> list[str]:
    """Unlike Path.glob, this passes over a folder that has just been renamed."""
    return [*glob.glob(f"{folder}/{pattern}"), *glob.glob(f"{folder}/*/{pattern}")]  # noqa: PTH207


def is_saving(folder: Path) -> bool:
    return bool(in_runs(folder, ".*.partial/") or in_runs(folder, "checkpoints/.*.partial/"))


def logged_steps(folder: Path) -> int:
    return sum(Path(file).read_bytes().count(b"\n") for file in in_runs(folder, "metrics.jsonl"))


def kill_once(arguments: list[str], folder: Path, steps: int, delay: float, in_a_save: bool) -> bool:
    """After `steps` more steps. Gives whether it struck while a folder was being written."""
    goal = logged_steps(folder) + steps
    process = start(arguments, folder)
    while process.is_alive() and (logged_steps(folder) < goal or (in_a_save and not is_saving(folder))):
        time.sleep(0.002)
    time.sleep(delay)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    if process.exitcode != -signal.SIGKILL:
        sys.exit(f"{' '.join(arguments)} ended with {process.exitcode} before it could be killed.")
    return is_saving(folder)


def survives(name: str, kills: int, chance: random.Random) -> bool:
    arguments = [*JOB, *CASES[name].split(), f"max_steps={STEPS_PER_KILL * (kills + 2)}"]
    place = Path(f"case{list(CASES).index(name)}")
    straight, killed = place / "straight", place / "killed"
    expected = finish(arguments, straight)
    stride, saving = logged_steps(straight) // (kills + 2), 0
    for number in range(kills):
        in_a_save = number % 2 == 0
        delay = chance.uniform(0, 0.01 if in_a_save else 0.04)
        saving += kill_once(arguments, killed, chance.randint(1, stride - 2), delay, in_a_save)
    is_same = finish(arguments, killed) == expected
    print(
        f"{name}: {kills} kills, {saving} during a save: {'identical' if is_same else 'DIFFERENT'}",
        flush=True,
    )
    return is_same


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=60, help="in all, shared among the cases")
    kills, chance = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_inputs()
        outcomes = [
            survives(name, len(range(index, kills, len(CASES))), chance) for index, name in enumerate(CASES)
        ]
    sys.exit(not all(outcomes))
