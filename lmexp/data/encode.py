"""Records to tokens, a few megabytes at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from lmexp.data.chat.template import Rendered
from lmexp.data.records import BadRow, Record, Rejected
from lmexp.data.store import StoreWriter
from lmexp.data.tokenizer import Tokenizer

GROUP_CHARS = 1 << 20
GROUP_RECORDS = 2048


def write_store(
    folder: Path,
    items: Iterable[tuple[str, Record | Rejected]],
    tokenizer: Tokenizer,
    chat_limit: int | None,
    skip_bad_rows: bool,
) -> None:
    """`chat_limit` is the length that conversations are truncated to, and None for text."""
    writer = StoreWriter(folder, len(tokenizer), chat_limit)

    def reject(split: str, row: Rejected) -> None:
        if row.broken and not skip_bad_rows:
            raise row.error()
        writer.drop(split, "broken row" if row.broken else row.reason, row.where)

    def records() -> Iterator[tuple[str, Record]]:
        for split, item in items:
            if isinstance(item, Rejected):
                reject(split, item)
            else:
                yield split, item

    for group in _groups(records()):
        encode = _encode_texts if chat_limit is None else _encode_conversations
        for (split, record), encoded in zip(
            group, encode([record for _, record in group], tokenizer), strict=True
        ):
            if isinstance(encoded, Rejected):
                reject(split, encoded)
            else:
                writer.add(split, *encoded, record.domain, record.where)
    writer.close()
    tokenizer.save(folder)


def _groups(records: Iterable[tuple[str, Record]]) -> Iterator[list[tuple[str, Record]]]:
    group, chars = [], 0
    for split, record in records:
        group.append((split, record))
        chars += len(record.text())
        if chars >= GROUP_CHARS or len(group) >= GROUP_RECORDS:
            yield group
            group, chars = [], 0
    yield group


Encoded = tuple[np.ndarray, np.ndarray] | Rejected


def _encode_texts(records: list[Record], tokenizer: Tokenizer) -> Iterator[Encoded]:
    encodings = tokenizer.backend.encode_batch_fast(
        [record.text() for record in records], add_special_tokens=False
    )
    for record, encoding in zip(records, encodings, strict=True):
        tokens = np.array([tokenizer.start_id, *encoding.ids, *[tokenizer.end_id] * record.complete])
        yield tokens, np.ones(len(tokens), dtype=bool)


def _encode_conversations(records: list[Record], tokenizer: Tokenizer) -> Iterator[Encoded]:
    rendered: list[Rendered | Rejected] = []
    for record in records:
        assert isinstance(record.content, list), "a source of kind chat yields lists of turns"
        try:
            rendered.append(tokenizer.template.render(record.content))
        except BadRow as error:
            rendered.append(Rejected(record.where, str(error)))
    encoded = iter(tokenizer.template.encode([item for item in rendered if isinstance(item, Rendered)]))
    return (item if isinstance(item, Rejected) else next(encoded) for item in rendered)
