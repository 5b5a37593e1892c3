"""`data=tokens`: a token store that already exists, checked before it is used."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lmexp.checks import Count, UserError
from lmexp.data.readers.find import fetch
from lmexp.data.records import Record, Turn
from lmexp.data.source import DataSource, Kind
from lmexp.data.store.cache import CACHE_VERSION, cached
from lmexp.data.store.corpus import SPLITS, Corpus, Split, is_supervised
from lmexp.data.store.writer import StoreWriter
from lmexp.data.tokenizer import Tokenizer
from lmexp.runtime.files import digest


class TokenData(DataSource):
    def __init__(self, path: str | None, max_documents: Count | None = None) -> None:
        super().__init__(max_documents=max_documents)
        if not path:
            raise UserError("data=tokens needs data.path=<a folder, or hf://datasets/owner/name/subfolder>.")
        self.path, self.folder = path, fetch(path)
        if not self.folder.is_dir():
            raise UserError(
                f"data.path: {path} is not a folder. Give the folder that holds train_tokens.npy."
            )
        val = Corpus.open(self.folder, "text").val
        if val.documents_per_example > 1:
            raise UserError(
                f"{path} is a store of preference pairs. Give their files, with data=preferences."
            )
        # Unless the task says which: answers among unsupervised prompts are conversations.
        masked = np.count_nonzero(~is_supervised(val.labels))
        self.kind = "chat" if masked > len(val) else "text"

    def __str__(self) -> str:
        return self.path

    def content_fingerprint(self) -> str:
        return digest(str(self.folder))  # the text behind the tokens is not known

    def expect(self, kind: Kind) -> None:
        self.kind = kind

    def use_prompts(self, with_columns: bool) -> None:
        raise UserError(
            f"This task reads prompts from their files, and {self} is a token store. Use data=chat."
        )

    def _held_out(self) -> Iterator[tuple[list[Turn], Record]]:
        return iter(())  # a store has tokens, and no turns

    def tokenizer(self, vocab_size: int) -> Tokenizer:
        if not (self.folder / "tokenizer.json").exists():
            raise UserError(f"{self} has no tokenizer.json. Name the one that made it with tokenizer.path.")
        return Tokenizer.load(self.folder)

    def prepare(self, tokenizer: Tokenizer, seq_len: int) -> Corpus:
        if (self.folder / "tokenizer.json").exists():
            made_with = Tokenizer.load(self.folder).backend.get_vocab()
            if not made_with.items() <= tokenizer.backend.get_vocab().items():
                raise UserError(f"{self} was made with another tokenizer than the model's. Prepare it again.")
        corpus = Corpus.open(self.folder, self.kind)
        train = corpus.train
        _check_layout(train, f"{self}: train")
        _check_layout(corpus.val, f"{self}: val")
        if self.max_documents and self.max_documents < len(train):
            offsets = train.offsets[: self.max_documents + 1]
            end = offsets[-1]
            train = replace(train, tokens=train.tokens[:end], labels=train.labels[:end], offsets=offsets)
        scans = {
            name: _scan(split, f"{self}: {name}", len(tokenizer))
            for name, split in zip(SPLITS, (train, corpus.val), strict=True)
        }
        counts = {
            name: {"supervised_tokens": count, "dropped": 0, "truncated": 0}
            for name, (_, count) in scans.items()
        }
        metadata: dict[str, Any] = {"fingerprint": digest(scans), "counts": counts, "drop_reasons": {}}
        metadata["held_out_hash"] = int(scans["val"][0], 16)  # of the tokens, since their text is not known
        corpus = replace(corpus, train=train, metadata=metadata)
        return _truncated(corpus, len(tokenizer), seq_len) if self.kind == "chat" else corpus


def _check_layout(split: Split, name: str) -> None:
    tokens, offsets = len(split.tokens), split.offsets
    if len(split.labels) != tokens:
        raise UserError(f"{name}_labels has {len(split.labels):,} entries for {tokens:,} tokens. Align them.")
    if len(offsets) < 2 or offsets[0] != 0 or offsets[-1] != tokens or (np.diff(offsets) < 0).any():
        raise UserError(f"{name}_offsets should rise from 0 to the number of tokens, {tokens:,}.")
    if len(split.domains) != len(split):
        raise UserError(f"{name}_domains has {len(split.domains):,} entries for {len(split):,} documents.")


def _scan(split: Split, name: str, vocab_size: int) -> tuple[str, int]:
    """Check every id and label. Gives a hash of the content, and the number of supervised targets."""
    content = hashlib.sha256(split.offsets.tobytes() + split.domains.astype(np.int64).tobytes())
    targets = 0
    for start, tokens, labels in split.blocks():
        supervised = is_supervised(labels)
        if (outside := (tokens < 0) | (tokens >= vocab_size)).any():
            raise UserError(
                f"{name}_tokens holds id {tokens[outside][0]}, outside the vocabulary of {vocab_size:,}. "
                "Use the model or tokenizer.path that the store was made for."
            )
        if (shifted := supervised & (labels != tokens)).any():
            raise UserError(
                f"{name}_labels differs from the tokens at entry {start + shifted.argmax():,}. "
                "Label i should be token i or -100; lmexp does the shifting."
            )
        content.update(tokens.astype(np.int32).tobytes() + supervised.tobytes())
        targets += int(supervised.sum())
    targets -= int(is_supervised(split.labels[split.offsets[:-1][np.diff(split.offsets) > 0]]).sum())
    if not targets:
        raise UserError(f"{name}_labels has no supervised token. Mark the answers with their token ids.")
    return content.hexdigest(), targets


def _truncated(corpus: Corpus, vocab_size: int, seq_len: int) -> Corpus:
    """A cached copy that holds conversations to the rules of `data=chat`."""

    def build(folder: Path) -> None:
        writer = StoreWriter(folder, vocab_size, seq_len)
        writer.held_out_hash = corpus.metadata["held_out_hash"]
        for name, split in zip(SPLITS, (corpus.train, corpus.val), strict=True):
            for index in range(len(split)):
                domain = corpus.domain_name(int(split.domains[index]))
                writer.add(name, *split.document(index), domain, f"{name} document {index}")
        writer.close()

    key = digest(CACHE_VERSION, corpus.fingerprint, corpus.domain_names, seq_len)
    return Corpus.open(cached("stores", key, build), corpus.kind)
