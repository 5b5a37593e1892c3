"""`data=mix`, and a list in `data.path`: several sources in one store, each as a domain."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lmexp.checks import Share, UserError, listed
from lmexp.components import bind, build, target_of
from lmexp.data.cleaning.settings import Cleaning, cleaning_keys
from lmexp.data.readers.detect import FILE_SOURCES, detect_kind
from lmexp.data.readers.files import name_of
from lmexp.data.records import Record, Turn
from lmexp.data.source import DataSource, Kind
from lmexp.data.store.cache import CACHE_VERSION, cached
from lmexp.data.store.corpus import Corpus, why_empty
from lmexp.data.store.writer import MAX_DOMAINS, StoreWriter
from lmexp.data.tokenizer import Tokenizer
from lmexp.data.tokens import TokenData
from lmexp.runtime.files import digest


class Mixture(DataSource):
    """Each of `sources` has the keys of a data source, and a `weight` unless none has.

    The other arguments are for every source that does not have its own.
    """

    location_keys = ("sources.*.path", "sources.*.val_path")

    def __init__(
        self,
        sources: dict[str, dict[str, Any]] | None,
        val_fraction: Share | None = None,
        system: str | None = None,
    ) -> None:
        super().__init__(val_fraction, system=system)
        if not sources or len(sources) > MAX_DOMAINS:
            raise UserError(
                f"data=mix needs 1 to {MAX_DOMAINS} sources, as in "
                "'data.sources={us: {path: a.jsonl, weight: 1}, maths: {path: b.jsonl, weight: 3}}'."
            )
        self.weights = _weights(sources)
        shared = {} if val_fraction is None else {"val_fraction": val_fraction}
        self.sources = {
            name: _build_source(shared | node, f"data.sources.{name}") for name, node in sources.items()
        }
        self.kind = next(iter(self.sources.values())).kind
        _clean_together(text_sources(self))

    def __str__(self) -> str:
        return f"a mixture of {', '.join(self.sources)}"

    def content_fingerprint(self) -> str:
        return digest([(name, source.fingerprint) for name, source in self.sources.items()])

    @cached_property
    def _cache_key(self) -> str:
        return digest([(name, source._cache_key) for name, source in self.sources.items()])

    def expect(self, kind: Kind) -> None:
        for source in self.sources.values():
            source.expect(kind)
        self.kind = kind

    def use_pairs(self) -> None:
        for source in self.sources.values():
            source.use_pairs()
        self.documents_per_example = 2

    def use_prompts(self, with_columns: bool) -> None:
        for source in self.sources.values():
            source.use_prompts(with_columns)

    def layout(self) -> dict[str, list[str]]:
        return {
            f"{name}: {use}": files
            for name, source in self.sources.items()
            for use, files in source.layout().items()
        }

    def tokenizer(self, vocab_size: int) -> Tokenizer:
        """A token store among the sources fixes it. Otherwise it is trained on all of them."""
        stores = [source for source in self.sources.values() if isinstance(source, TokenData)]
        return stores[0].tokenizer(vocab_size) if stores else super().tokenizer(vocab_size)

    def tokenizer_sample(self, share: float = 1.0) -> Iterator[str]:
        samples = (source.tokenizer_sample(share / len(self.sources)) for source in self.sources.values())
        return itertools.chain.from_iterable(samples)

    def _held_out(self) -> Iterator[tuple[list[Turn], Record]]:
        for source in self.sources.values():
            yield from source._held_out()

    def check_unchanged(self) -> None:
        for source in self.sources.values():
            source.check_unchanged()

    def prepare(self, tokenizer: Tokenizer, seq_len: int) -> Corpus:
        self.expect(self.kind)
        parts = {}
        for name, source in self.sources.items():
            source.system = self.system if source.system is None else source.system
            part = parts[name] = source.prepare(tokenizer, seq_len)
            if not len(part.val) or (not len(part.train) and source.val_fraction < 1):
                raise UserError(why_empty(part, f"The source {name}"))

        untrained = [name for name, part in parts.items() if not len(part.train)]
        if 0 < len(untrained) < len(parts):
            raise UserError(f"The source {untrained[0]} has nothing to train on. Lower its val_fraction.")

        def merge(folder: Path) -> None:
            writer = StoreWriter(folder, len(tokenizer), None, self.documents_per_example)
            for name, part in parts.items():
                writer.add_corpus(part, name)
            writer.close()
            tokenizer.save(folder)

        contents = [(name, part.metadata) for name, part in parts.items()]
        folder = cached("stores", digest(CACHE_VERSION, tokenizer.fingerprint, contents), merge)
        return replace(Corpus.open(folder, self.kind), weights=self.weights)


def build_data(node: Any) -> DataSource:
    """The source of a config's `data`. Several paths become a mixture in their natural proportions."""
    paths = node.get("path") if isinstance(node, dict) else None
    if not isinstance(paths, list) or not paths:
        return _build_cleaned(node, "data")
    val_paths = node.get("val_path") or [None] * len(paths)
    if not isinstance(val_paths, list) or len(val_paths) != len(paths):
        return _build_cleaned(node, "data")  # one validation set for all, so they are one source
    if len(set(map(str, paths))) < len(paths):
        raise UserError("data.path names a file twice. To see one more often, use data=mix with weights.")
    sources = {}
    for name, path, val_path in zip(_names(list(map(str, paths))), paths, val_paths, strict=True):
        sources[name] = node | {"path": path} | ({"val_path": val_path} if val_path else {})
    return Mixture(sources, node.get("val_fraction"))


def _names(paths: list[str]) -> list[str]:
    """Each file's stem, or as much of its path as tells it from the others."""
    names = [name_of(Path(path)) for path in paths]
    for depth in range(1, max(len(Path(path).parts) for path in paths) + 1):
        counts = Counter(names)
        names = [
            "/".join(Path(path).parts[-depth:]) if counts[name] > 1 else name
            for name, path in zip(names, paths, strict=True)
        ]
    return names


def _weights(sources: dict[str, dict[str, Any]]) -> tuple[float, ...] | None:
    if all(node.get("weight") is None for node in sources.values()):
        return None
    for name, node in sources.items():
        weight = node.get("weight")
        if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
            raise UserError(f"data.sources.{name}.weight should be a number of 0 or more, not {weight}.")
    if not any(node["weight"] for node in sources.values()):
        raise UserError("data.sources: every weight is 0. Raise one.")
    return tuple(node["weight"] for node in sources.values())


def _build_source(node: dict[str, Any], key: str) -> DataSource:
    settings = {name: value for name, value in node.items() if name != "weight"}
    if "_target_" not in settings:
        if not settings.get("path"):
            raise UserError(f"{key} needs a path.")
        first = listed(settings["path"])[0]
        settings["_target_"] = FILE_SOURCES[detect_kind(str(first), settings)]
    if settings["_target_"] == FILE_SOURCES["tokens"]:
        settings.pop("val_fraction", None)  # a store has its split
    return _build_cleaned(settings, key)


def _build_cleaned(node: Any, key: str) -> DataSource:
    """A mixture hands its cleaning keys on to each source that lacks its own."""
    source_class = target_of(node, key)
    keys = cleaning_keys(source_class)
    given = {name: node[name] for name in keys if node.get(name) is not None}
    settings = {name: value for name, value in node.items() if name not in keys}
    if source_class is Mixture and isinstance(settings.get("sources"), dict):
        for name, own in list(settings["sources"].items()):
            if isinstance(own, dict):
                inherited = {each: value for each, value in given.items() if own.get(each) is None}
                settings["sources"] = settings["sources"] | {name: own | inherited}
        return build(settings, key)
    cleaning = bind(Cleaning, given, f"{key}.")()
    source = build(settings, key)
    if cleaning.steps and isinstance(source, TokenData):
        raise UserError(
            f"{key}: {source} is a token store, and only text can be cleaned. Clean its files instead."
        )
    if cleaning.steps:
        source._cleaning = cleaning
        _clean_together([source])
    return source


def _clean_together(sources: list[DataSource]) -> None:
    settings = {source: source._cleaning or Cleaning() for source in sources}
    if cleaned := [source for source in sources if settings[source].steps]:
        from lmexp.data.cleaning.cleaner import SourceCleaner  # and with it numba and scipy

        cleaner = SourceCleaner(settings)
        for source in cleaned:
            source._cleaner = cleaner


def text_sources(data: DataSource) -> list[DataSource]:
    """The sources that have records: `data` itself, or those of a mixture."""
    if isinstance(data, Mixture):
        return [each for source in data.sources.values() for each in text_sources(source)]
    return [] if isinstance(data, TokenData) else [data]
