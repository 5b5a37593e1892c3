"""Filters and `near` against the same steps of datatrove on the same cores, and how lmexp grows with tenfold text.

Both read JSON Lines and write the documents that stay. lmexp's time includes its start, and its split.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

OURS = """
import json, sys
from lmexp.data.cleaning.findings import output_files, write_documents
from lmexp.data.mixture import build_data
data = build_data(json.loads(sys.argv[1]))
write_documents(data, output_files(sys.argv[2], data))
"""
# A child's peak memory starts at its parent's, so a small process goes between this one and the job.
MEASURING = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
DOCUMENT_CHARS = 8000


def documents_in(folders: list[Path], size: float) -> list[str]:
    """The .py, .rst and .txt files in a seeded order, cut at line ends into documents, up to `size` bytes."""
    files = sorted(
        file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".rst", ".txt")
    )
    random.Random(0).shuffle(files)
    documents, total = [], 0
    for file in filter(Path.is_file, files):
        text = file.read_text(encoding="utf-8", errors="replace")
        while text.strip() and total < size:
            end = text.find("\n", DOCUMENT_CHARS) + 1 or len(text)
            documents += filter(None, [text[:end].strip()])
            total, text = total + len(text[:end].encode()), text[end:]
    return documents


def write_input(documents: list[str], folder: Path) -> None:
    """One file for each core, which is how datatrove shares out its work."""
    (folder / "input").mkdir()
    cores = os.cpu_count()
    for part in range(cores):
        rows = ({"id": str(index), "text": documents[index]} for index in range(part, len(documents), cores))
        (folder / f"input/part{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "held_out.jsonl").write_text('{"text": "Nothing is held out."}\n')


def timed(command: list, folder: Path) -> tuple[float, float]:
    """Seconds, and peak bytes."""
    started = time.perf_counter()
    environment = os.environ | {"LMEXP_CACHE": str(folder / "cache")}
    peak = subprocess.check_output([sys.executable, "-c", MEASURING, *command], env=environment)
    return time.perf_counter() - started, int(peak) * (1 if sys.platform == "darwin" else 1024)


def texts_in(files) -> set[str]:
    return {json.loads(line)["text"] for file in files for line in file.read_bytes().splitlines()}


def agreement(documents: list[str], ours: set[str], theirs: set[str]) -> float:
    """The share of documents that both keep or both remove. Each may keep another one of a cluster, which differs."""
    return float(np.mean([(text in ours) == (text in theirs) for text in documents]))


def compare(documents: list[str], args: argparse.Namespace, ways: list[str], folder: Path) -> None:
    write_input(documents, folder)
    data = {
        "_target_": "lmexp.data.TextData",
        "path": str(folder / "input"),
        "val_path": str(folder / "held_out.jsonl"),
    }
    filters = ["length", "prose", "repetition"] if args.prose else ["length", "repetition"]
    data |= {"filters": filters, "dedup": "near"}
    seconds, peak = timed([sys.executable, "-c", OURS, json.dumps(data), folder / "kept.jsonl"], folder)
    ours, megabytes = texts_in([folder / "kept.jsonl"]), sum(len(text.encode()) for text in documents) / 1e6
    print(f"{megabytes:.0f} MB, {len(documents):,} documents")
    print(f"  lmexp: {seconds:.1f} s, {peak / 1e9:.2f} GB, keeps {len(ours):,}", flush=True)
    for words in ways:
        script = Path(__file__).with_name("clean_datatrove.py")
        taken, _ = timed([args.peer, script, folder / "input", folder / words, words, *filters], folder)
        theirs = texts_in((folder / words / "kept").iterdir())
        print(
            f"  datatrove with {words}: {taken:.1f} s, {taken / seconds:.2f}× lmexp's; keeps {len(theirs):,}; "
            f"they agree on {agreement(documents, ours, theirs):.1%}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folders", type=Path, nargs="+", help="of real text, such as an environment's site-packages"
    )
    parser.add_argument(
        "--peer", type=Path, help="the Python of an environment with datatrove[processing] and spacy"
    )
    parser.add_argument("--megabytes", type=float, default=300)
    parser.add_argument(
        "--words", nargs="+", default=["spacy", "split"], help="datatrove's ways to find words"
    )
    parser.add_argument(
        "--prose", action="store_true", help="also that filter, which removes nearly all code"
    )
    args = parser.parse_args()
    # The first, short run compiles lmexp's kernels.
    for megabytes, ways in (
        (0.1, []),
        (args.megabytes / 10, []),
        (args.megabytes, args.words if args.peer else []),
    ):
        with tempfile.TemporaryDirectory() as place:
            compare(documents_in(args.folders, 1e6 * megabytes), args, ways, Path(place))
