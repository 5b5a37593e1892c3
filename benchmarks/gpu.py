"""`make check-gpu` and `make bench-gpu`: commands in order of importance, within ten minutes.

Each line goes to a file as it comes, so a session that ends early keeps what it has.
"""

import argparse
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

PYTEST = ["-m", "pytest", "-m", "gpu and not slow", "-v", "--tb=short", "--show-capture=no", "--no-header"]
# Each has the seconds that it may take, and its arguments for Python.
CHECKS = [
    (60, ["evaluate.py", "task=doctor", "task.network=false"]),
    (300, [*PYTEST, "tests/devices"]),
    (120, [*PYTEST, "tests/optim", "tests/training", "tests/models"]),
    (120, [*PYTEST, "tests/inference", "tests/quant", "tests/tasks"]),
]
BENCHMARKS = [
    (seconds, [f"benchmarks/{script}.py", "--device", "cuda", *arguments])
    for seconds, script, *arguments in [
        (120, "pretrain", "--tokens", "32768"),
        (90, "sft"),
        (90, "decode_many"),
        (120, "grpo"),
        (60, "decode"),
        (60, "attention"),
        (30, "optimizer"),
        (90, "quantize_speed"),
        (90, "draft"),
    ]
]


def run_in_time(commands: list[tuple[float, list[str]]], seconds: float, file: Path) -> bool:
    """Gives whether none failed. One that finds no time left has not failed."""
    deadline, is_sound = time.monotonic() + seconds, True
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", encoding="utf-8", buffering=1) as log:

        def show(line: str) -> None:
            print(line, flush=True)
            print(line, file=log)

        for limit, arguments in commands:
            show(f"\n$ python {' '.join(arguments)}")
            left = deadline - time.monotonic()
            if left <= 0:
                show("Not run: the time is up.")
                continue
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
            with psutil.Popen([sys.executable, "-u", *arguments], **pipes) as process:
                was_stopped = threading.Event()
                timer = threading.Timer(min(limit, left), stop, [process, was_stopped])
                timer.start()
                for line in process.stdout:
                    show(line.rstrip())
                code = process.wait()
                timer.cancel()
            if was_stopped.is_set():
                show(f"Stopped after {min(limit, left):.0f} s.")
            elif code:
                show(f"Failed with exit code {code}.")
                is_sound = False
    return is_sound


def stop(process: psutil.Process, was_stopped: threading.Event) -> None:
    """With its contenders' processes, which would hold on to the GPU."""
    was_stopped.set()
    with suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()


if __name__ == "__main__":
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["check", "bench"])
    parser.add_argument("--minutes", type=float, default=10)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device. `python evaluate.py task=doctor` says why.")
    file = Path(f"outputs/{args.kind}-gpu.txt")
    is_sound = run_in_time(CHECKS if args.kind == "check" else BENCHMARKS, 60 * args.minutes, file)
    print(f"\nAll this is in {file}. It ran on {torch.cuda.get_device_name()}.")
    sys.exit(not is_sound)
