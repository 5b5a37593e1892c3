"""Cleaning in two passes. The first judges every training document and is cached, and the second applies that."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lmexp.data.cleaning.duplicates import Signatures
from lmexp.data.cleaning.excluded import ExcludedTexts
from lmexp.data.cleaning.filters import apply_filter
from lmexp.data.cleaning.settings import Cleaning
from lmexp.data.examples import shortened
from lmexp.data.records import Record
from lmexp.data.source import DataSource, Placed
from lmexp.data.store.cache import cached
from lmexp.data.tokenizer import Tokenizer
from lmexp.runtime.files import digest, read_json, write_json
from lmexp.tracking import console

# A document's fate. From REMOVED on, it also tells the step: REMOVED + its index in `Cleaning.steps`.
KEPT, REWRITTEN, REMOVED = range(3)
EXAMPLES = 3  # of each step
EXAMPLE_CHARS = 200
Document = tuple[int, int]  # the index of a source, and of a record in it


class SourceCleaner:
    """For one source, or for those of a mixture together, since one may hold copies of another's documents."""

    def __init__(self, settings: dict[DataSource, Cleaning]) -> None:
        self.settings, self.sources = settings, list(settings)

    @cached_property
    def key(self) -> str:
        return digest(
            [(source._cache_key, cleaning.fingerprint) for source, cleaning in self.settings.items()]
        )

    def clean(
        self, source: DataSource, items: Iterable[Placed], tokenizer: Tokenizer | None, report: dict[str, Any]
    ) -> Iterator[Placed]:
        """The items that stay. `report` gets the documents, the tokens and some examples of each step."""
        cleaning, index = self.settings[source], self.sources.index(source)
        steps, examples = cleaning.steps, read_json(self._folder / "examples.json")[str(index)]
        report |= {step: {"documents": 0, "tokens": 0, "examples": examples.get(step, [])} for step in steps}
        fates = iter(self.fates(source))
        for split, item in items:
            if not isinstance(item, Record) or (fate := next(fates)) == KEPT:
                yield split, item
            elif fate == REWRITTEN:
                yield split, _filtered(cleaning, item)[0]
            else:
                removed = report[steps[fate - REMOVED]]
                removed["documents"] += 1
                if tokenizer:
                    [encoding] = tokenizer.backend.encode_batch_fast(
                        [item.whole_text()], add_special_tokens=False
                    )
                    removed["tokens"] += len(encoding)

    def fates(self, source: DataSource) -> np.ndarray:
        """Of each of its records, in their order. Those of the validation split are all kept."""
        return np.load(self._folder / f"fates_{self.sources.index(source)}.npy")

    @cached_property
    def _folder(self) -> Path:
        return cached("cleanings", self.key, self._judge)

    def _judge(self, folder: Path) -> None:
        all_settings = self.settings.values()
        signatures = Signatures(has_bands=any(cleaning.dedup == "near" for cleaning in all_settings))
        signed = array("q")  # the source and the record of each signature
        fates = [self._first_pass(index, signatures, signed) for index in range(len(self.sources))]
        originals = (
            self._mark_duplicates(fates, signatures, np.reshape(signed, (-1, 2))) if len(signatures) else {}
        )
        write_json(folder / "examples.json", self._examples(fates, originals))
        for index, source in enumerate(self.sources):
            np.save(folder / f"fates_{index}.npy", fates[index])
            source.check_unchanged()

    def _first_pass(self, index: int, signatures: Signatures, signed: array) -> np.ndarray:
        """Apply the filters and the excluded texts, and sign the documents that are left."""
        source = self.sources[index]
        cleaning, steps = self.settings[source], self.settings[source].steps
        excluded = ExcludedTexts(cleaning.excluded_files)
        anyone_dedups = any(each.dedups for each in self.settings.values())
        anyone_is_near = any(each.dedup == "near" for each in self.settings.values())
        fates = array("H")
        for split, as_read in console.track(_records(source), "Cleaning", total=len(source._survey[0])):
            record, step = _filtered(cleaning, as_read) if split == "train" else (as_read, None)
            if split == "train" and not step and excluded.occur_in(record.whole_text()):
                step = "exclude"
            if split == "val" and anyone_dedups:
                signatures.add(record, as_read, is_training=False, is_near=anyone_is_near)
                signed.extend((index, len(fates)))
            elif split == "train" and cleaning.dedups and not step:
                signatures.add(record, as_read, is_training=True, is_near=cleaning.dedup == "near")
                signed.extend((index, len(fates)))
            if step:
                fates.append(REMOVED + steps.index(step))
            else:
                fates.append(KEPT if record is as_read else REWRITTEN)
        return np.array(fates)

    def _mark_duplicates(
        self, fates: list[np.ndarray], signatures: Signatures, signed: np.ndarray
    ) -> dict[Document, Document]:
        """Gives the originals of the first few duplicates of each source and step."""
        exact, near = signatures.originals()
        own = np.arange(len(signatures))
        is_exact = signatures.is_training & (exact != own)
        is_near = signatures.is_training & (near != own) & ~is_exact
        originals: dict[Document, Document] = {}
        for index, cleaning in enumerate(self.settings.values()):
            for step, is_copy, original in ("exact", is_exact, exact), ("near", is_near, near):
                if step in cleaning.steps:
                    copies = np.flatnonzero(is_copy & (signed[:, 0] == index))
                    fates[index][signed[copies, 1]] = REMOVED + cleaning.steps.index(step)
                    originals |= {
                        tuple(signed[each]): tuple(signed[original[each]]) for each in copies[:EXAMPLES]
                    }
        return originals

    def _examples(self, fates: list[np.ndarray], originals: dict[Document, Document]) -> dict[int, Any]:
        """By source and step. Their texts are read again, so that no pass has to keep any."""
        shown = {
            (index, int(place)): step
            for index, cleaning in enumerate(self.settings.values())
            for number, step in enumerate(cleaning.steps)
            for place in np.flatnonzero(fates[index] == REMOVED + number)[:EXAMPLES]
        }
        wanted, texts = {*shown, *originals.values()}, {}
        for index, source in enumerate(self.sources):
            last = max((place for owner, place in wanted if owner == index), default=-1)
            for place, (split, record) in zip(range(last + 1), _records(source), strict=False):
                if (index, place) in wanted:
                    where = record.where + (" (validation)" if split == "val" else "")
                    texts[index, place] = {
                        "where": where,
                        "text": shortened(record.whole_text(), EXAMPLE_CHARS),
                    }
        examples: dict[int, Any] = {index: defaultdict(list) for index in range(len(self.sources))}
        for document, step in shown.items():
            original = {"original": texts[originals[document]]} if document in originals else {}
            examples[document[0]][step].append(texts[document] | original)
        return examples


def _records(source: DataSource) -> Iterator[tuple[str, Record]]:
    return ((split, item) for split, item in source._split() if isinstance(item, Record))


def _filtered(cleaning: Cleaning, record: Record) -> tuple[Record, str | None]:
    """The record after all filters, and the name of the one that removed it, if any did."""
    for name, function in cleaning.functions.items():
        kept = apply_filter(name, function, record)
        if kept is None:
            return record, name
        record = kept
    return record, None
