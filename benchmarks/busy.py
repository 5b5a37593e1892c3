"""Training beside a process that keeps one core busy, and what being ready for that costs on a quiet machine."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from checkouts import ROOT, train

SPINNING = {"GOMP_SPINCOUNT": "300000", "KMP_BLOCKTIME": "200"}  # the OpenMP runtimes' own defaults
# Whether a busy process runs, and the job's environment.
CASES = {
    "one thread, quiet": (False, {"OMP_NUM_THREADS": "1"}),
    "busy": (True, {}),
    "quiet": (False, {}),
    "quiet, with spinning threads": (False, SPINNING),
}


def rate(settings: list[str], is_busy: bool, variables: dict[str, str]) -> float:
    with subprocess.Popen([sys.executable, "-c", f"while {is_busy}: pass"]) as other:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                _, [result] = train(ROOT, Path(scratch, "run"), *settings, **variables)
        finally:
            other.kill()
    return result["tokens_per_second"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("settings", nargs="*", help="for every run, as in size=small")
    args = parser.parse_args()
    settings = ["hardware=cpu", "max_steps=30", "eval_interval=1000", "eval_max_tokens=256", "previews=[]"]
    rounds = [
        {name: rate([*settings, *args.settings], *case) for name, case in CASES.items()}
        for _ in range(args.rounds)
    ]
    rates = {name: statistics.median(each[name] for each in rounds) for name in CASES}
    for name, value in rates.items():
        spread = " ".join(f"{each[name]:,.0f}" for each in rounds)
        print(
            f"{name:<30} {value:8,.0f} tokens/s, {value / rates['one thread, quiet']:.2f}× one thread ({spread})"
        )
