"""The operations that a training step sends to a device, beside an earlier commit. It needs no GPU.

They are counted on the tests' pretend accelerator. Like MPS it runs no Triton kernel, and unlike any real device it
takes attention, RMSNorm and AdamW apart. So the counts are higher than a GPU's, and say nothing of time.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from checkouts import FIRST_RELEASE, ROOT, unpack

COUNTING = """
import os, runpy, sys, torch
counts = runpy.run_path(sys.argv.pop(1))["counts"]
from lmexp import cli
from lmexp.training.trainer import Trainer

if sys.argv.pop(1) == "cuda":
    for module in list(sys.modules.values()):
        if "compiles_each_shape" in vars(module):
            module.compiles_each_shape = lambda x: False

def counted(self, number, lr, step=Trainer.step):
    counts.clear()
    metrics = step(self, number, lr)
    print("launches", counts["launches"], flush=True)
    return metrics if number < 6 else os._exit(0)

Trainer.step, torch.accelerator.synchronize = counted, lambda *device: None
cli.train()
"""


def launches(checkout: Path, model: str, like: str) -> float:
    """The mean of steps 3 to 6. The first two also check fast paths and make the optimizer's state."""
    with tempfile.TemporaryDirectory() as scratch:
        job = [
            "eval_interval=100",
            "eval_max_tokens=256",
            "previews=[]",
            "wandb.mode=disabled",
        ]
        command = [
            sys.executable,
            "-c",
            COUNTING,
            ROOT / "tests/devices/pretend.py",
            like,
            f"model={model}",
            *job,
        ]
        done = subprocess.run(
            [*command, f"hydra.run.dir={scratch}/run"],
            cwd=checkout,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
    counts = [int(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("launches ")][2:]
    return sum(counts) / len(counts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=FIRST_RELEASE)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        earlier = unpack(args.commit, Path(name))
        for model in "xonelm", "llama":
            theirs = launches(earlier, model, "cuda")  # which had no padding for MPS
            for like, how in (
                ("cuda", "with exact shapes, as on CUDA"),
                ("mps", "padded to few shapes, as on MPS"),
            ):
                ours = launches(ROOT, model, like)
                print(
                    f"{model}, {how}: {ours:,.0f}, and {theirs:,.0f} at {args.commit}: {ours / theirs:.2f}×"
                )
