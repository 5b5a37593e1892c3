"""The steps of a run of train.py, beside those of an earlier commit. The two take turns step by step."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from checkouts import ROOT, unpack

WARM_STEPS = 2


def train_in_turns(checkout: str, words: list[str]) -> None:
    sys.path.insert(0, checkout)
    from lmexp import cli  # before torch, which reads the settings for OpenMP that it makes

    # isort: split
    import torch
    from race import Turn, work

    from lmexp.training.trainer import Trainer

    def run(turn: Turn) -> None:
        step = Trainer.step

        def in_turn(trainer: Trainer, number: int, lr: float) -> dict:
            if number > WARM_STEPS:
                turn()
            return step(trainer, number, lr)

        Trainer.step = in_turn
        with Path(os.devnull).open("w") as sys.stdout:
            sys.argv = ["train.py", *words]
            cli.train()

    work(run, torch.device("cpu"))


def main(args: argparse.Namespace) -> None:
    from race import race

    length = WARM_STEPS + args.steps + 1  # the last step, with its validation, is not timed
    settings = [*args.settings, f"max_steps={length}", f"eval_interval={length}", "previews=[]"]
    with tempfile.TemporaryDirectory() as scratch:
        checkouts = {"lmexp": ROOT, args.commit: unpack(args.commit, Path(scratch))}
        folders = {name: Path(scratch, f"run of {name}") for name in checkouts}
        commands = {
            name: [
                sys.executable,
                __file__,
                f"--worker={root}",
                *settings,
                f"hydra.run.dir='{folders[name]}'",
            ]
            for name, root in checkouts.items()
        }
        race(commands, args.steps, args.steps, "steps")
        for name, folder in folders.items():
            result = json.loads((folder / "result.json").read_bytes())
            print(f"validation loss, {name}: {result['val_loss']:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="c9ac381", help="by default, that of version 0.2.0")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--worker", help="internal")
    parser.add_argument("settings", nargs="*", help="as in size=base")
    arguments = parser.parse_args()
    if arguments.worker:
        train_in_turns(arguments.worker, arguments.settings)
    else:
        main(arguments)
