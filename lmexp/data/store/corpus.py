"""The token store: flat, memory-mapped arrays of tokens and labels, with each document's offset."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lmexp.checks import UserError
from lmexp.runtime.files import check_format, read_json

FORMAT_VERSION = 2  # which has pairs. A store without any is written as version 1.
UNSUPERVISED = -100
SPLITS = ("train", "val")
ARRAY_NAMES = {
    "tokens": "tokens",
    "labels": "labels",
    "offsets": "offsets",
    "domains": "(?:domains|domain_ids)",
}


@dataclass(frozen=True)
class Split:
    """Document i is tokens[offsets[i]:offsets[i + 1]]. Label j is token j, or UNSUPERVISED."""

    tokens: np.ndarray
    labels: np.ndarray
    offsets: np.ndarray
    domains: np.ndarray
    documents_per_example: int = 1  # so many in a row always share a step and a micro-batch, as a pair must
    files: tuple[Path, Path] | None = None  # of the tokens and the labels
    values: dict[str, np.ndarray] = field(default_factory=dict)  # of each document; they are not stored

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def document(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Its tokens, and a mask of the supervised ones."""
        span = slice(self.offsets[index], self.offsets[index + 1])
        return self.tokens[span].astype(np.int64), is_supervised(self.labels[span])

    def blocks(self, size: int = 1 << 22) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """The start, tokens and labels of consecutive stretches that fit in memory."""
        for start in range(0, len(self.tokens), size):
            yield start, *self.read(start, start + size)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and labels through a mapping of their own, so that a pass leaves no pages in this process."""
        tokens, labels = map(_open_array, self.files) if self.files else (self.tokens, self.labels)
        stretch = slice(start, min(stop, len(self.tokens)))
        return tokens[stretch], labels[stretch]


def is_supervised(labels: np.ndarray) -> np.ndarray:
    """In an unsigned array, UNSUPERVISED has wrapped around."""
    return labels != np.array(UNSUPERVISED).astype(labels.dtype)


@dataclass(frozen=True)
class Corpus:
    folder: Path
    kind: str  # "text" is read as one stream, "chat" as whole conversations
    train: Split
    val: Split
    domain_names: dict[int, str]
    metadata: dict[str, Any]
    weights: tuple[float, ...] | None = None  # of a mixture's sources, which are its domains

    @classmethod
    def open(cls, folder: Path, kind: str) -> "Corpus":
        files = sorted(folder.glob("metadata*.json"))
        metadata = read_json(files[0]) if files else {}
        check_format(folder, metadata.get("lmexp_format", FORMAT_VERSION), FORMAT_VERSION)
        names = metadata.get("domain_names") or {}
        try:
            pairs = enumerate(names) if isinstance(names, list) else names.items()
            domain_names = {int(index): str(name) for index, name in pairs}
        except (ValueError, AttributeError):
            raise UserError(f'{files[0]}: domain_names should look like {{"0": "name"}}.') from None
        train, val = (
            _open_split(folder, split, metadata.get("documents_per_example", 1)) for split in SPLITS
        )
        return cls(folder, kind, train, val, domain_names or {0: "all"}, metadata)

    @property
    def fingerprint(self) -> str:
        return self.metadata["fingerprint"]

    @property
    def held_out_fingerprint(self) -> str:
        """Of the validation documents' text, whatever the tokenizer and the training data."""
        return f"{self.metadata['held_out_hash']:x}"

    def domain_name(self, index: int) -> str:
        return self.domain_names.get(index, f"domain {index}")


def rows_file(folder: Path, split: str) -> Path:
    """A store of prompts has a line there for each document."""
    return folder / f"{split}_rows.jsonl"


def why_empty(corpus: Corpus, name: str) -> str:
    split = "training" if len(corpus.val) else "validation" if len(corpus.train) else "any use"
    reasons = [
        f"{entry['rows']:,} dropped: {reason}" for reason, entry in corpus.metadata["drop_reasons"].items()
    ]
    fix = "Raise seq_len, or mend the rows" if reasons else "Change data.val_fraction"
    removed = {step: each["documents"] for step, each in corpus.metadata.get("removed", {}).items()}
    if len(corpus.val) and any(removed.values()):
        reasons += [f"{count:,} removed by {step}" for step, count in removed.items() if count]
        fix = "Clean it less"
    why = f" ({', '.join(reasons)})" if reasons else ""
    return f"{name} leaves no supervised token for {split}{why}. {fix}."


def _open_split(folder: Path, split: str, documents_per_example: int) -> Split:
    arrays, found = {}, {}
    for name, spelled in ARRAY_NAMES.items():
        pattern = re.compile(rf"{split}_{spelled}([_.-].*)?\.npy", re.IGNORECASE)
        files = [file for file in sorted(folder.iterdir()) if pattern.fullmatch(file.name)]
        if len(files) > 1:
            raise UserError(f"{folder} has both {files[0].name} and {files[1].name}. Keep one version there.")
        if files:
            arrays[name], found[name] = _open_array(files[0]), files[0]
        elif name in ("tokens", "offsets"):
            raise UserError(f"{folder} has no {split}_{name}.npy. docs/data.md describes a token store.")
    offsets = arrays["offsets"].astype(np.int64, copy=False)
    domains = arrays.get("domains", np.zeros(max(len(offsets) - 1, 0), dtype=np.int32))
    labels = "labels" if "labels" in arrays else "tokens"
    return Split(
        arrays["tokens"],
        arrays[labels],
        offsets,
        domains,
        documents_per_example,
        (found["tokens"], found[labels]),
    )


def _open_array(file: Path) -> np.ndarray:
    try:
        array = np.load(file, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(f"{file} is not a whole NumPy array of integers ({error}). Write it again.") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UserError(
            f"{file} should be a flat array of integers, not {array.dtype} of shape {array.shape}."
        )
    return np.asarray(array)
