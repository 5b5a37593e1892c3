"""The base of all data sources: the validation split, and the cached way from records to a token store."""

import itertools
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import numpy as np

from lmexp.checks import Count, Share, UserError
from lmexp.data.records import Record, Rejected, Turn, with_system
from lmexp.data.store.cache import CACHE_VERSION, cached
from lmexp.data.store.corpus import Corpus
from lmexp.data.store.encode import ChatEncoder, Encoder, TextEncoder
from lmexp.data.store.prompts import PromptEncoder
from lmexp.data.store.writer import StoreWriter
from lmexp.data.tokenizer import Tokenizer
from lmexp.runtime.files import digest
from lmexp.tracking import console
from lmexp.tracking.user_code import component_fingerprint

Kind = Literal["text", "chat"]
Placed = tuple[str, Record | Rejected]  # with the name of its split
VAL_FRACTION = 0.05
TOKENIZER_SAMPLE_CHARS = 50_000_000
# The trainer keeps each distinct word, and short rows bring ids and numbers.
TOKENIZER_SAMPLE_RECORDS = 100_000


class Cleaner(Protocol):
    """Takes documents out of the training split, or rewrites them. cleaning/ has the one that `data` configures."""

    @property
    def key(self) -> str: ...

    def clean(
        self,
        source: "DataSource",
        items: Iterable[Placed],
        tokenizer: Tokenizer | None,
        report: dict[str, Any],
    ) -> Iterator[Placed]: ...


class DataSource:
    """A subclass yields its `records`, and sets `kind = "chat"` if they are conversations."""

    kind: Kind = "text"
    has_validation = False  # whether `validation_records` replaces the automatic split
    skip_bad_rows = False
    system: str | None = None  # for conversations that have no system turn
    special_tokens = False  # whether a text that spells one gets the token
    documents_per_example = 1
    _gives_prompts = _gives_columns = False  # as `use_prompts` sets them

    location_keys: tuple[str, ...] = ("path", "val_path", "splits")  # they choose the files that are read
    _cleaner: Cleaner | None = None
    _cleaning: Any = None  # this source's settings for it
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Remember the arguments, so that the cache can tell apart the settings of a user's subclass."""
        source = super().__new__(cls)
        source._arguments = args, kwargs
        return source

    def __init__(
        self, val_fraction: Share | None = None, max_documents: Count | None = None, system: str | None = None
    ) -> None:
        self.val_fraction = VAL_FRACTION if val_fraction is None else val_fraction
        self.max_documents = max_documents
        if system is not None:
            self.system = system

    def records(self) -> Iterable[Record | Rejected]:
        raise NotImplementedError

    def validation_records(self) -> Iterable[Record | Rejected]:
        return ()

    def content_fingerprint(self) -> str:
        """Changes whenever the records do. Override it where there is a cheaper way than reading them."""
        items = itertools.chain(self.records(), self.validation_records())
        return digest(
            [digest(repr(item) + str(getattr(item, "template_args", None) or "")) for item in items]
        )

    def check_unchanged(self) -> None:
        """Called after the records were read, before what was made of them enters the cache."""

    def layout(self) -> dict[str, list[str]]:
        """The files that were found, by what became of them. Empty if there is nothing to tell."""
        return {}

    @cached_property
    def notes(self) -> dict[str, str]:
        """Warnings that came up in reading, each with the first place that it applies to."""
        return {}

    def __str__(self) -> str:
        return type(self).__name__

    def expect(self, kind: Kind) -> None:
        """Refuse a task that needs the other kind of data."""
        if kind != self.kind:
            fix = "data=chat, or task=pretrain" if kind == "chat" else "data=text, or task=sft"
            raise UserError(f"This task needs {kind} data, but {self} is {self.kind} data. Use {fix}.")

    def use_pairs(self) -> None:
        """From now on, give each chosen answer with its rejected one."""
        raise UserError(
            f"This task needs chosen and rejected answers, which {self} lacks. Use data=preferences."
        )

    def use_prompts(self, with_columns: bool) -> None:
        """From now on a row needs no answer, since the model writes one. A reward may want its other columns."""
        if self.kind != "chat":
            raise UserError(
                f"This task needs prompts, but {self} is text. Use data=chat, with a field named prompt."
            )
        self._gives_prompts, self._gives_columns = True, with_columns

    def tokenizer(self, vocab_size: int) -> Tokenizer:
        """A byte-level BPE trained on the training split before cleaning, so that all cleanings share it."""

        def build(folder: Path) -> None:
            console.say("Training the tokenizer")
            Tokenizer.train(self.tokenizer_sample(), vocab_size).save(folder)
            self.check_unchanged()

        return Tokenizer.load(cached("tokenizers", digest(self._cache_key, vocab_size), build))

    def prepare(self, tokenizer: Tokenizer, seq_len: int) -> Corpus:
        """The token store, built on first use. Conversations are truncated to `seq_len`; text is not."""
        limit = seq_len if self.kind == "chat" else None

        def build(folder: Path) -> None:
            writer = StoreWriter(folder, len(tokenizer), limit, self.documents_per_example)
            items = console.track(
                self._cleaned(tokenizer, writer.removed), "Tokenizing", len(self._survey[0])
            )
            self._encoder(writer, tokenizer).write(items)
            writer.held_out_hash = sum(self._held_out_hashes().tolist())
            self.check_unchanged()
            for warning, where in self.notes.items():
                writer.note(warning, where)
            writer.close(self._pooled_domains())
            tokenizer.save(folder)

        options = limit, self.system, self.special_tokens, self.documents_per_example
        key = digest(
            self._cache_key, self._cleaner.key if self._cleaner else None, tokenizer.fingerprint, options
        )
        return Corpus.open(cached("stores", key, build), self.kind)

    def _encoder(self, writer: StoreWriter, tokenizer: Tokenizer) -> Encoder:
        if self.kind == "chat":
            encoder = PromptEncoder if self._gives_prompts else ChatEncoder
            return encoder(writer, tokenizer, self.skip_bad_rows, self.system)
        if self.system:
            raise UserError(f"data.system is for conversations, but {self} is text. Drop it.")
        return TextEncoder(writer, tokenizer, self.skip_bad_rows, self.special_tokens)

    @cached_property
    def fingerprint(self) -> str:
        """Of the records and their split, whatever the tokenizer."""
        settings = self.kind, self.val_fraction, self.max_documents, self.skip_bad_rows
        return digest(type(self).__name__, self.content_fingerprint(), settings)

    @cached_property
    def _cache_key(self) -> str:
        """A user's subclass may make other records of the same files, so its code and its settings count too."""
        key = digest(CACHE_VERSION, self.fingerprint, component_fingerprint(self, *self._arguments))
        return digest(key, self._gives_columns) if self._gives_prompts else key

    def _checked(self, items: Iterable[Record | Rejected], limit: int | None) -> Iterator[Record | Rejected]:
        kept = 0
        for item in items:
            if isinstance(item, Rejected) and item.broken and not self.skip_bad_rows:
                raise item.error()
            yield item
            kept += isinstance(item, Record)
            if kept == limit:
                return

    @cached_property
    def _survey(self) -> tuple[np.ndarray, int]:
        """Each record's hash, and their total length. This quick pass meets a broken row before long work."""
        if self.has_validation:
            self._given_validation_hashes = self._hashes(self.validation_records(), None, "data.val_path")[0]
        return self._hashes(self.records(), self.max_documents, str(self))

    def _held_out_hashes(self) -> np.ndarray:
        hashes = self._survey[0]
        if self.has_validation:
            return self._given_validation_hashes
        return hashes[hashes <= np.uint64(self._validation_ceiling)]

    def _hashes(
        self, items: Iterable[Record | Rejected], limit: int | None, name: str
    ) -> tuple[np.ndarray, int]:
        hashes, chars, example = array("Q"), 0, ""
        for item in self._checked(items, limit):
            if isinstance(item, Record):
                hashes.append(item.content_hash())
                chars += len(item.text())
            else:
                example = example or f" ({item.where}: {item.reason})"
        if not hashes:
            raise UserError(f"{name} is empty: it holds no usable document{example}. Give a file with data.")
        return np.asarray(hashes), chars

    @cached_property
    def _validation_ceiling(self) -> int:
        """Records that hash to at most this are held out: whatever their order, and with their duplicates."""
        if self.has_validation:
            return -1
        if self.val_fraction == 1:
            return 2**64 - 1
        distinct = np.unique(self._survey[0])
        if len(distinct) < 2:
            raise UserError(
                f"{self} holds one distinct document, too few to hold some out. Add more, or give data.val_path."
            )
        held_out = np.clip(round(self.val_fraction * len(distinct)), 1, len(distinct) - 1)
        return int(distinct[held_out - 1])

    def _pooled_domains(self) -> set[str]:
        """Those that are too small to tell anything, and are reported as one."""
        return set()

    def _cleaned(self, tokenizer: Tokenizer | None, report: dict[str, Any]) -> Iterator[Placed]:
        """Cleaning follows the split, so that it never changes which documents are held out."""
        return self._cleaner.clean(self, self._split(), tokenizer, report) if self._cleaner else self._split()

    def _split(self) -> Iterator[Placed]:
        ceiling = self._validation_ceiling
        for item in self._checked(self.records(), self.max_documents):
            held_out = item.content_hash() <= ceiling if isinstance(item, Record) else self.val_fraction == 1
            yield "val" if held_out else "train", item
        for item in self._checked(self.validation_records(), None):
            yield "val", item

    def held_out_conversations(self) -> Iterator[tuple[list[Turn], dict[str, Any] | None]]:
        """Each with its template's arguments."""
        return ((turns, record.template_args) for turns, record in self._held_out())

    def _held_out(self) -> Iterator[tuple[list[Turn], Record]]:
        for split, item in self._split():
            if split == "val" and isinstance(item, Record) and isinstance(item.content, list):
                yield with_system(item.content, self.system), item

    def tokenizer_sample(self, share: float = 1.0) -> Iterator[str]:
        """Training text, thinned evenly to a `share` of what the trainer can count in memory."""
        hashes, chars = self._survey
        stride = 1 + int(max(chars / TOKENIZER_SAMPLE_CHARS, len(hashes) / TOKENIZER_SAMPLE_RECORDS) / share)
        training = (item for split, item in self._split() if split == "train" and isinstance(item, Record))
        return (record.text() for record in itertools.islice(training, 0, None, stride))
