"""Writing a token store as its documents come."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lmexp.data.chat.answers import Encoded
from lmexp.data.store.corpus import FORMAT_VERSION, SPLITS, UNSUPERVISED, Corpus, is_supervised, rows_file
from lmexp.runtime.files import digest, write_json

OTHER_DOMAINS = "other"
MAX_DOMAINS = 200  # a `source` field may hold a different address in every row
MAX_NOTES = 30


class _ArrayFile:
    """A .npy file written as it grows. NumPy pads the header, so the final length fits in its place."""

    def __init__(self, path: Path, dtype: type[np.integer]) -> None:
        self.file = path.open("wb")
        self.dtype = np.dtype(dtype)
        self.length = 0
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
        self.removed: dict[str, dict[str, Any]] = {}  # by each step of cleaning
        self.held_out_hash = 0  # the sum of the validation documents' hashes, which no order changes
        self._rows: dict[str, BinaryIO] = {}  # by split, in a store of prompts
        self._columns: dict[str, None] = {}  # that any of those rows has
        self._rows_hash = hashlib.sha256()
        for arrays in self.arrays.values():
            arrays["offsets"].extend([0])

    def add(self, split: str, tokens: np.ndarray, supervised: np.ndarray, domain: str, where: str) -> bool:
        """Whether the document was kept."""
        truncated = self.limit is not None and len(tokens) > self.limit
        labels = np.where(supervised, tokens, UNSUPERVISED)[: self.limit]
        targets = int(supervised[1 : self.limit].sum())  # nothing predicts a document's first token
        if not targets:
            reason = f"no answer within seq_len={self.limit}" if truncated else "no supervised token"
            self.drop(split, reason, where)
            return False
        self.counts[split].update(supervised_tokens=targets, truncated=int(truncated))
        if domain not in self.domains and len(self.domains) >= MAX_DOMAINS:
            domain = OTHER_DOMAINS
        arrays = self.arrays[split]
        arrays["tokens"].extend(tokens[: self.limit])
        arrays["labels"].extend(labels)
        arrays["offsets"].extend([arrays["tokens"].length])
        arrays["domains"].extend([self.domains.setdefault(domain, len(self.domains))])
        return True

    def add_row(self, split: str, row: dict[str, Any]) -> None:
        """For the latest document. Tables also hold dates and decimals, which become text."""
        if split not in self._rows:
            self._rows[split] = rows_file(self.folder, split).open("wb")
        self._rows[split].write(json.dumps(row, default=str).encode() + b"\n")
        self._rows_hash.update(json.dumps(row | {"where": None}, default=str).encode())
        self._columns |= dict.fromkeys(row["columns"])

    def add_pair(self, split: str, chosen: Encoded, rejected: Encoded, domain: str, where: str) -> None:
        """Adds both sides or neither."""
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
        self.held_out_hash += corpus.metadata["held_out_hash"]
        for name, split in zip(SPLITS, (corpus.train, corpus.val), strict=True):
            arrays = self.arrays[name]
            arrays["offsets"].extend(split.offsets[1:] + arrays["tokens"].length)
            arrays["domains"].extend(np.full(len(split), index, dtype=np.int32))
            for _, tokens, labels in split.blocks():
                arrays["tokens"].extend(tokens)
                signed = tokens.astype(np.int32)  # an unsigned type could not hold UNSUPERVISED
                arrays["labels"].extend(np.where(is_supervised(labels), signed, UNSUPERVISED))
            if rows_file(corpus.folder, name).exists():
                with rows_file(corpus.folder, name).open("rb") as lines:
                    for line in lines:
                        self.add_row(name, json.loads(line))
            self.counts[name].update(corpus.metadata["counts"][name])
        for reason, entry in corpus.metadata["drop_reasons"].items():
            self.reasons.setdefault(reason, entry | {"rows": 0})["rows"] += entry["rows"]
        for step, entry in corpus.metadata.get("removed", {}).items():
            total = self.removed.setdefault(step, {"documents": 0, "tokens": 0, "examples": []})
            self.removed[step] = {key: total[key] + entry[key] for key in total}
        self.notes = corpus.metadata.get("notes", {}) | self.notes
        self.divided_conversations += corpus.metadata.get("divided_conversations", 0)

    def note(self, warning: str, where: str) -> None:
        """Kept in the store, so that a run which finds it in the cache is warned too."""
        if len(self.notes) < MAX_NOTES:
            self.notes.setdefault(warning, where)

    def drop(self, split: str, reason: str, where: str) -> None:
        self.counts[split]["dropped"] += 1
        self.reasons.setdefault(reason, {"rows": 0, "first": where})["rows"] += 1

    def close(self, pooled_domains: Collection[str] = ()) -> None:
        """Pooled domains keep their numbers, which decide the evaluation's sample, and share one name."""
        if any(name in pooled_domains for name in self.domains):
            pooled_domains = {*pooled_domains, OTHER_DOMAINS}
        names = {
            str(index): "all" if name in pooled_domains else name for name, index in self.domains.items()
        }
        hashes = [array.close() for arrays in self.arrays.values() for array in arrays.values()]
        for file in self._rows.values():
            file.close()
        if self._rows:
            hashes.append(self._rows_hash.hexdigest())
        metadata = {
            "lmexp_format": 1,
            "fingerprint": digest(hashes),
            "held_out_hash": self.held_out_hash,
            "domain_names": names,
            "removed": self.removed,
            "counts": self.counts,
            "drop_reasons": self.reasons,
            "notes": self.notes,
            "divided_conversations": self.divided_conversations,
        }
        if self._rows:
            metadata["columns"] = list(self._columns)
        if self.documents_per_example > 1:
            metadata |= {"lmexp_format": FORMAT_VERSION, "documents_per_example": self.documents_per_example}
        write_json(self.folder / "metadata.json", metadata)
