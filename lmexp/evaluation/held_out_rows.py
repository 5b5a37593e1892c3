"""The user's own rows behind held-out examples. A token store keeps only their tokens."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from lmexp.checks import UserError
from lmexp.data.chat.messages import Message
from lmexp.data.chat.template import shared_start
from lmexp.data.examples import Example
from lmexp.data.records import message_of
from lmexp.data.source import DataSource
from lmexp.data.tokenizer import Tokenizer


class HeldOutRow(NamedTuple):
    messages: list[Message]  # up to the answer
    template_args: dict[str, Any] | None
    answer: str
    columns: dict[str, Any]  # as the file has them


def reference_of(example: Example, tokenizer: Tokenizer) -> str:
    return tokenizer.decode([token for token in example.answer if token not in tokenizer.stop_ids])


def rows_of(examples: list[Example], data: DataSource, tokenizer: Tokenizer) -> list[HeldOutRow | None]:
    """For each example, the row that gives its prompt's tokens. Of several, the one with its answer."""
    if not tokenizer.chat_template:
        return [None] * len(examples)
    wanted = [(tuple(example.prompt), reference_of(example, tokenizer).strip()) for example in examples]
    prompts, missing = {prompt for prompt, _ in wanted}, Counter(wanted)
    candidates = defaultdict(list)
    for row in _held_out_rows(data):
        with suppress(UserError):  # such a row is in no store
            prompt = tuple(tokenizer.template.encode_prompt(row.messages, row.template_args))
            if prompt in prompts:
                candidates[prompt].append(row)
                missing -= Counter([(prompt, row.answer)])
        if not missing:
            break
    return [_take_closest(candidates[prompt], reference) for prompt, reference in wanted]


def _take_closest(rows: list[HeldOutRow], reference: str) -> HeldOutRow | None:
    """`seq_len` may have cut the reference short."""
    if not rows:
        return None
    closest = max(rows, key=lambda row: (row.answer == reference, len(shared_start(row.answer, reference))))
    rows.remove(closest)
    return closest


def _held_out_rows(data: DataSource) -> Iterator[HeldOutRow]:
    for turns, record in data._held_out():
        messages = [message_of(turn) for turn in turns]
        for index in reversed(range(1, len(turns))):
            if turns[index].role == "assistant":
                answer = turns[index].content.strip()
                yield HeldOutRow(messages[:index], record.template_args, answer, record.source_row or {})
