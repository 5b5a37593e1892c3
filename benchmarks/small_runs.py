"""A sweep of default runs, from start to end, beside an earlier commit."""

import argparse
import tempfile
from pathlib import Path

from checkouts import FIRST_RELEASE, ROOT, train, unpack

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=FIRST_RELEASE)
    parser.add_argument("--jobs", type=int, default=12)
    parser.add_argument("settings", nargs="*", help="for every run, as in max_steps=100")
    args = parser.parse_args()
    sweep = "-m", f"seed=range({args.jobs})", *args.settings

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        earlier = unpack(args.commit, scratch)
        for index, checkout in enumerate([earlier, ROOT]):  # which fills the caches of data and kernels
            train(checkout, scratch / f"warm-{index}", *args.settings, "max_steps=1", "eval_max_tokens=256")
        their_seconds, theirs = train(earlier, scratch / "theirs", *sweep)
        our_seconds, ours = train(ROOT, scratch / "ours", *sweep)

    print(
        f"{args.jobs} runs: {our_seconds:.0f} s, and {their_seconds:.0f} s: {our_seconds / their_seconds:.2f}×"
    )
    for label, results in ("here", ours), (args.commit, theirs):
        print(f"validation losses, {label}:", *(f"{each['val_loss']:.4f}" for each in results))
