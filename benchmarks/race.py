"""Contenders in processes of their own, for their peak memory. They take turns step by step."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable

import torch

Turn = Callable[[], None]  # a contender calls it before each step


def work(run: Callable[[Turn], None], device: torch.device) -> None:
    """Wait for a line before each step; answer with the seconds so far and the peak memory."""
    answers, sys.stdout = sys.stdout, sys.stderr
    seconds, started = 0.0, None

    def turn() -> None:
        nonlocal seconds, started
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds += time.perf_counter() - started if started else 0
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else resident
        print(json.dumps([seconds, peak]), file=answers, flush=True)
        sys.stdin.readline()
        started = time.perf_counter()

    run(turn)
    turn()


def race(commands: dict[str, list[str]], turns: int, count: int, unit: str) -> None:
    """Prints each one's rate for `count` units of work, and its memory. One of them is "lmexp"."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {name: subprocess.Popen(command, **pipes) for name, command in commands.items()}
    workers = {name: worker for name, worker in workers.items() if worker.stdout.readline()}
    results = {}
    for _ in range(turns):
        for name, worker in workers.items():
            print(file=worker.stdin, flush=True)
            results[name] = json.loads(worker.stdout.readline())
    for worker in workers.values():
        worker.communicate()

    our_seconds, our_peak = results["lmexp"]
    for name, (seconds, peak) in results.items():
        ratios = f"lmexp: {seconds / our_seconds:.2f}× the speed, {our_peak / peak:.2f}× the memory"
        figures = f"{name:<18} {count / seconds:7.2f} {unit}/s {peak / 1e9:6.2f} GB"
        print(figures, "" if name == "lmexp" else ratios, flush=True)
    for name in commands.keys() - results.keys():
        print(f"{name:<18} did not start; see its error above")
