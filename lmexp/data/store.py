"""The token store: flat, memory-mapped arrays of tokens and labels, with each document's offset."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmexp.checks import UserError
from lmexp.runtime.files import check_format, digest, read_json, write_json

FORMAT_VERSION = 2  # which has pairs. A store without any is written as version 1.
UNSUPERVISED = -100
SPLITS = ("train", "val")
MAX_DOMAINS = 200  # a `source` field may hold a different address in every row
MAX_NOTES = 10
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

    def domain_name(self, index: int) -> str:
        return self.domain_names.get(index, f"domain {index}")


def why_empty(corpus: Corpus, name: str) -> str:
    split = "training" if len(corpus.val) else "validation" if len(corpus.train) else "any use"
    reasons = [
        f"{entry['rows']:,} dropped: {reason}" for reason, entry in corpus.metadata["drop_reasons"].items()
    ]
    fix = "Raise seq_len, or mend the rows" if reasons else "Change data.val_fraction"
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


class _ArrayFile:
    """A .npy file written as it grows. NumPy pads the header, so the final length fits in its place."""

    def __init__(self, path: Path, dtype: type[np.integer]) -> None:
        self.file, self.dtype, self.length = path.open("wb"), np.dtype(dtype), 0
        self.hash = hashlib.sha256()
        self._write_header()

    def extend(self, values: Any) -> None:
        data = np.asarray(values).astype(self.dtype).tobytes()
        self.file.write(data)
        self.hash.update(data)
        self.length += len(values)

    def close(self) -> str:
        self.file.seek(0)
        self._write_header()
        self.file.close()
        return self.hash.hexdigest()

    def _write_header(self) -> None:
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": (self.length,)}
        np.lib.format.write_array_header_1_0(self.file, header)


class StoreWriter:
    """Streams documents to disk, truncated to `limit` tokens if given, and counts what became of them."""

    def __init__(
        self, folder: Path, vocab_size: int, limit: int | None, documents_per_example: int = 1
    ) -> None:
        self.folder, self.limit, self.documents_per_example = folder, limit, documents_per_example
        token_type = np.int16 if vocab_size <= 2**15 else np.int32
        types = {"tokens": token_type, "labels": token_type, "offsets": np.int64, "domains": np.int32}
        self.arrays = {
            split: {name: _ArrayFile(folder / f"{split}_{name}.npy", dtype) for name, dtype in types.items()}
            for split in SPLITS
        }
        self.counts = {split: Counter(supervised_tokens=0, dropped=0, truncated=0) for split in SPLITS}
        self.reasons: dict[str, dict[str, Any]] = {}
        self.notes: dict[str, str] = {}  # each warning, and the first place that it applies to
        self.divided_conversations = 0  # that became several examples
        self.domains: dict[str, int] = {}
        for arrays in self.arrays.values():
            arrays["offsets"].extend([0])

    def add(self, split: str, tokens: np.ndarray, supervised: np.ndarray, domain: str, where: str) -> None:
        truncated = self.limit is not None and len(tokens) > self.limit
        labels = np.where(supervised, tokens, UNSUPERVISED)[: self.limit]
        targets = int(supervised[1 : self.limit].sum())  # nothing predicts a document's first token
        if not targets:
            self.drop(
                split, f"no answer within seq_len={self.limit}" if truncated else "no supervised token", where
            )
            return
        self.counts[split].update(supervised_tokens=targets, truncated=int(truncated))
        if domain not in self.domains and len(self.domains) >= MAX_DOMAINS:
            domain = "other"
        arrays = self.arrays[split]
        arrays["tokens"].extend(tokens[: self.limit])
        arrays["labels"].extend(labels)
        arrays["offsets"].extend([arrays["tokens"].length])
        arrays["domains"].extend([self.domains.setdefault(domain, len(self.domains))])

    def add_pair(
        self,
        split: str,
        chosen: tuple[np.ndarray, np.ndarray],
        rejected: tuple[np.ndarray, np.ndarray],
        domain: str,
        where: str,
    ) -> None:
        """Both or neither. Each is its tokens, and a mask of the supervised ones."""
        if not all(supervised[1 : self.limit].any() for _, supervised in (chosen, rejected)):
            self.drop(split, f"no answer within seq_len={self.limit}", where)
        elif np.array_equal(chosen[0][: self.limit], rejected[0][: self.limit]):
            self.drop(split, f"the answers are the same within seq_len={self.limit}", where)
        else:
            self.add(split, *chosen, domain, where)
            self.add(split, *rejected, domain, where)

    def add_corpus(self, corpus: Corpus, domain: str) -> None:
        """All of another store, as one domain."""
        index = self.domains.setdefault(domain, len(self.domains))
        for name, split in zip(SPLITS, (corpus.train, corpus.val), strict=True):
            arrays = self.arrays[name]
            arrays["offsets"].extend(split.offsets[1:] + arrays["tokens"].length)
            arrays["domains"].extend(np.full(len(split), index, dtype=np.int32))
            for _, tokens, labels in split.blocks():
                arrays["tokens"].extend(tokens)
                arrays["labels"].extend(
                    np.where(is_supervised(labels), tokens.astype(np.int32), UNSUPERVISED)
                )
            self.counts[name].update(corpus.metadata["counts"][name])
        for reason, entry in corpus.metadata["drop_reasons"].items():
            self.reasons.setdefault(reason, entry | {"rows": 0})["rows"] += entry["rows"]
        self.notes = corpus.metadata.get("notes", {}) | self.notes
        self.divided_conversations += corpus.metadata.get("divided_conversations", 0)

    def note(self, warning: str, where: str) -> None:
        """Kept in the store, so that a run which finds it in the cache is warned too."""
        if len(self.notes) < MAX_NOTES:
            self.notes.setdefault(warning, where)

    def drop(self, split: str, reason: str, where: str) -> None:
        self.counts[split]["dropped"] += 1
        self.reasons.setdefault(reason, {"rows": 0, "first": where})["rows"] += 1

    def close(self) -> None:
        hashes = [array.close() for arrays in self.arrays.values() for array in arrays.values()]
        metadata = {
            "lmexp_format": 1,
            "fingerprint": digest(hashes),
            "domain_names": {str(index): name for name, index in self.domains.items()},
            "counts": self.counts,
            "drop_reasons": self.reasons,
            "notes": self.notes,
            "divided_conversations": self.divided_conversations,
        }
        if self.documents_per_example > 1:
            metadata |= {"lmexp_format": FORMAT_VERSION, "documents_per_example": self.documents_per_example}
        write_json(self.folder / "metadata.json", metadata)
