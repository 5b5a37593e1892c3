"""What the benchmarks share: alternating timed runs, and a table of medians with spread."""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import lmexp  # noqa: F401  (before torch, which reads the settings for OpenMP that it makes)

# isort: split
import torch

# As lmexp's scripts have it, and here for the peers too. torch reads it at its first large allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--device", type=torch.device, default="cpu")
    arguments.add_argument("--rounds", type=int, default=rounds)
    return arguments


def alternate(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds of each call, after one untimed round. Taking turns spreads a noisy machine's load evenly."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def report(seconds: dict[str, list[float]], peer: str, tokens: int | None = None) -> None:
    """Print milliseconds, or tokens/s if each call handled `tokens`, and the speed relative to `peer`."""
    unit = "tokens/s" if tokens else "ms"
    width = max(map(len, seconds))
    for name, times in seconds.items():
        figures = [tokens / taken if tokens else 1000 * taken for taken in times]
        ratio = statistics.median(seconds[peer]) / statistics.median(times)
        spread = f"({min(figures):,.1f} to {max(figures):,.1f})"
        print(
            f"{name:<{width}}  {statistics.median(figures):10,.1f} {unit} {spread:<24} {ratio:5.2f}× {peer}"
        )
