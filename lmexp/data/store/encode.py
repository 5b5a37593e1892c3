"""Records to tokens, a few megabytes at a time."""

import itertools
from collections.abc import Iterable

import numpy as np

from lmexp.data.chat.answers import Conversation, Encoded, Example, encode_examples
from lmexp.data.chat.messages import KNOWN_DETAILS
from lmexp.data.chat.template import any_of
from lmexp.data.readers.fields import may_matter
from lmexp.data.records import BadRow, Record, Rejected, Turn, message_of, with_system
from lmexp.data.store.writer import StoreWriter
from lmexp.data.tokenizer import Tokenizer

GROUP_CHARS = 1 << 20
GROUP_RECORDS = 2048

Placed = tuple[str, Record]  # with the name of its split


class Encoder:
    def __init__(self, writer: StoreWriter, tokenizer: Tokenizer, skip_bad_rows: bool) -> None:
        self.writer, self.tokenizer, self.skip_bad_rows = writer, tokenizer, skip_bad_rows

    def write(self, items: Iterable[tuple[str, Record | Rejected]]) -> None:
        group: list[Placed] = []
        chars = 0
        for split, item in items:
            if isinstance(item, Rejected):
                self.reject(split, item)
                continue
            group.append((split, item))
            chars += len(item.text())
            if chars >= GROUP_CHARS or len(group) >= GROUP_RECORDS:
                self.write_group(group)
                group, chars = [], 0
        self.write_group(group)

    def write_group(self, group: list[Placed]) -> None:
        raise NotImplementedError

    def reject(self, split: str, row: Rejected) -> None:
        if row.broken and not self.skip_bad_rows:
            raise row.error()
        self.writer.drop(split, "broken row" if row.broken else row.reason, row.where)


class TextEncoder(Encoder):
    def __init__(
        self, writer: StoreWriter, tokenizer: Tokenizer, skip_bad_rows: bool, special_tokens: bool
    ) -> None:
        super().__init__(writer, tokenizer, skip_bad_rows)
        self.special_tokens = special_tokens
        self.backend = tokenizer.backend_with_special_tokens() if special_tokens else tokenizer.backend
        self.spelling = any_of(tokenizer.special_tokens)

    def write_group(self, group: list[Placed]) -> None:
        start, end = self.tokenizer.start_id, self.tokenizer.end_id
        texts = [record.text() for _, record in group]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        for (split, record), text, encoding in zip(group, texts, encodings, strict=True):
            ids, needs_end = encoding.ids, record.complete
            if self.special_tokens:  # the text may spell its own start and end
                ids = ids[1:] if ids[:1] == [start] else ids
                needs_end = needs_end and ids[-1:] != [end]
            elif spelled := self.spelling.search(text):
                self.writer.note(
                    f"The text holds {spelled[0]}, which is trained on as letters. "
                    "To make it the model's token, set data.special_tokens=true",
                    record.where,
                )
            tokens = np.array([start, *ids, end] if needs_end else [start, *ids])
            self.writer.add(split, tokens, np.ones(len(tokens), dtype=bool), record.domain, record.where)


class ChatEncoder(Encoder):
    def __init__(
        self, writer: StoreWriter, tokenizer: Tokenizer, skip_bad_rows: bool, system: str | None
    ) -> None:
        super().__init__(writer, tokenizer, skip_bad_rows)
        self.system = system
        self.named_fields: set[str] = set()

    def write_group(self, group: list[Placed]) -> None:
        owners = []
        examples: list[Example] = []
        for split, record in group:
            try:
                conversations = [self._examples(turns, record) for turns in self.conversations_of(record)]
            except BadRow as error:
                self.reject(split, Rejected(record.where, str(error)))
                continue
            owners.append((split, record, conversations))
            examples += itertools.chain(*conversations)
        encoded = encode_examples(self.tokenizer.template, examples)
        for split, record, conversations in owners:
            sequences = [list(itertools.chain(*itertools.islice(encoded, len(own)))) for own in conversations]
            self.add(split, record, sequences)

    def conversations_of(self, record: Record) -> list[str | list[Turn]]:
        return [record.content]

    def add(self, split: str, record: Record, sequences: list[list[Encoded]]) -> None:
        """`sequences` has a list for each of the record's conversations."""
        if not sequences[0]:
            self.writer.drop(split, "no supervised token", record.where)
        if len(sequences[0]) > 1:
            self.writer.divided_conversations += 1
        for tokens, supervised in sequences[0]:
            self.writer.add(split, tokens, supervised, record.domain, record.where)

    def _examples(self, content: str | list[Turn], record: Record) -> list[Example]:
        assert isinstance(content, list), "a source of kind chat yields lists of turns"
        self._note_unread(content, record)
        turns = with_system(content, self.system)
        # Each answer renders all before it, and no more turns than this fit in a sequence.
        turns = turns[: (self.writer.limit or len(turns)) // 2 + 2]
        conversation = Conversation(
            self.tokenizer.template, list(map(message_of, turns)), record.template_args
        )
        answers = [index for index, turn in enumerate(turns) if turn.role == "assistant" and turn.supervised]
        examples = conversation.examples(answers)
        for note in sorted(conversation.notes):
            self.writer.note(note, record.where)
        return examples

    def _note_unread(self, turns: list[Turn], record: Record) -> None:
        """The reader passes on what it does not know. If the template ignores it too, it is named once."""
        reads = self.tokenizer.template.reads
        unread = {repr(name) for name in record.template_args or () if name != "tools" and not reads(name)}
        for turn in turns:
            for name, value in getattr(turn, "details", {}).items():
                if name not in KNOWN_DETAILS and not reads(name) and may_matter(name, value):
                    unread.add(f"{name[:40]!r} of {turn.role} turns")
        if new := sorted(unread - self.named_fields):
            self.named_fields.update(new)
            self.writer.note(
                f"Neither lmexp nor the chat template acts on {', '.join(new)}. An answer is trained on in full "
                "unless its weight is 0; if another field says that, set 'data.fields={weight: NAME}'",
                record.where,
            )
