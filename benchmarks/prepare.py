"""Time and peak memory of `task=prepare` as the input grows tenfold, and the time of a second, cached run.

Text is a sample file's documents over and over, each numbered so that none repeats.
"""

import argparse
import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet

TRAIN = Path(__file__).parents[1] / "train.py"


def write_text(sample: Path, file: Path, megabytes: int) -> None:
    documents = sample.read_text(encoding="utf-8").split("<|endoftext|>")
    with file.open("w", encoding="utf-8") as out:
        for number, document in enumerate(itertools.cycle(documents)):
            out.write(f"{number}. {document.strip()}\n<|endoftext|>\n")
            if number % 100 == 0 and out.tell() >= megabytes * 1e6:
                return


def write_rows(file: Path, count: int) -> None:
    rows = ({"question": f"What is {n} doubled?", "answer": f"Twice {n} is {2 * n}."} for n in range(count))
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), file)
        return
    with file.open("w", newline="") as out:
        if file.suffix == ".csv":
            csv.writer(out).writerows(itertools.chain([("question", "answer")], map(dict.values, rows)))
        else:
            out.writelines(json.dumps(row) + "\n" for row in rows)


def prepare(kind: str, file: Path) -> str:
    command = [
        sys.executable,
        TRAIN,
        "task=prepare",
        f"data={kind}",
        f"data.path={file}",
        "wandb.mode=disabled",
    ]
    started = time.perf_counter()
    job = subprocess.Popen(
        command,
        cwd=file.parent,
        env=os.environ | {"LMEXP_CACHE": str(file.parent)},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"Preparing {file} failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{time.perf_counter() - started:6.1f} s, {peak / 1e9:.2f} GB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, help="a sample with <|endoftext|> lines; without it, chat rows are made up"
    )
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=500_000)
    args = parser.parse_args()
    for suffix, share in itertools.product(
        [".txt"] if args.text else [".jsonl", ".csv", ".parquet"], (10, 1)
    ):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, f"data{suffix}")
            if args.text:
                write_text(args.text, file, args.megabytes // share)
                print(
                    f"{args.megabytes // share:>5} MB: {prepare('text', file)}; again: {prepare('text', file)}",
                    flush=True,
                )
            else:
                write_rows(file, args.rows // share)
                print(f"{args.rows // share:>7} rows of {suffix:<8}: {prepare('chat', file)}", flush=True)
