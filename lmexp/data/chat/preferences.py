"""`data=preferences`: a prompt with a chosen and a rejected answer, from rows in the shapes that people have."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from lmexp.data.chat.answers import Encoded
from lmexp.data.chat.source import PARTS, ChatData, as_context
from lmexp.data.chat.template import shared_start
from lmexp.data.chat.turns import role_of
from lmexp.data.readers.fields import field_name, found_fields
from lmexp.data.readers.file_source import Unusable
from lmexp.data.readers.tables.cells import cell_text, parse_cell
from lmexp.data.records import Record, Turn, message_of, rewritten_turns, turn_rows
from lmexp.data.store.encode import ChatEncoder, Encoder
from lmexp.data.store.writer import StoreWriter
from lmexp.data.tokenizer import Tokenizer

SIDES = {"chosen": ("chosen", "chosen_response"), "rejected": ("rejected", "rejected_response")}
TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")  # as hh-rlhf writes them
WORD = re.compile(r"\w+|\S")
TURNS_IN_A_CELL = re.compile(r"""\s*(?P<list>\[)?\s*\{\s*["'](role|from|content|value)["']""")

Parts = tuple[list[Turn], list[Turn], list[Turn]]  # the prompt, the chosen answer and the rejected one


@dataclass(slots=True)
class Pair(Record):
    """`content` is the conversation with the chosen answer. The turns before the answer are context only."""

    rejected: list[Turn] = field(default_factory=list)  # the same with the other answer
    prompt_turns: int = 0

    def content_hash(self) -> int:
        """Of the prompt, so that no validation prompt is trained on."""
        return Record(self.content[: self.prompt_turns]).content_hash()

    def whole_text(self, with_system: bool = True) -> str:
        return Record([*self.content, *self.rejected[self.prompt_turns :]]).whole_text(with_system)

    def rewritten(self, rewrite: Callable[[str], str]) -> Self:
        return replace(Record.rewritten(self, rewrite), rejected=rewritten_turns(self.rejected, rewrite))

    def as_row(self) -> dict[str, Any]:
        row, start = Record.as_row(self), self.prompt_turns
        turns = row.pop("messages")
        return {
            "prompt": turns[:start],
            "chosen": turns[start:],
            "rejected": turn_rows(self.rejected[start:]),
            **row,
        }


class PreferenceData(ChatData):
    """To every task but dpo and prepare, it is the conversations with the chosen answers."""

    mappable = (*SIDES, *(name for name in ChatData.mappable if name not in (*PARTS["completion"], "label")))

    def use_pairs(self) -> None:
        self.documents_per_example = 2

    def check_fields(self, names: list[str]) -> str | None:
        if problem := self._missing_mapped_field(names):
            return problem
        if all(self._side_name(names, side) for side in SIDES):
            return None
        return (
            f"a pair needs a chosen and a rejected answer; {found_fields(names)}. "
            "Name yours with 'data.fields={chosen: NAME, rejected: NAME}'"
        )

    def record_of(self, row: dict[str, Any], domain: str, where: str) -> Record:
        prompt, chosen, rejected = self._parts(row, where)
        prompt = self._with_system(prompt, row)
        if not any(turn.role == "user" and turn.content.strip() for turn in prompt):
            raise Unusable("empty prompt")
        if not all(answer and answer[0].role == "assistant" for answer in (chosen, rejected)):
            raise Unusable("the two conversations do not part at an answer")
        for answer in chosen[0], rejected[0]:
            if not answer.supervised:
                raise Unusable("an answer has a weight of 0" if answer.content.strip() else "empty answer")
        context = [as_context(turn) for turn in prompt]
        arguments = self._template_args(row, where)
        return Pair(context + chosen, domain, where, True, arguments, context + rejected, len(context))

    def _parts(self, row: dict[str, Any], where: str) -> Parts:
        """A side may be an answer, or a whole conversation."""
        values = [row[self._side_name(list(row), side)] for side in SIDES]
        if values[0] == values[1]:
            raise Unusable("the chosen and the rejected answer are the same")
        asked = self._one(row, "prompt")
        if all(isinstance(text, str) for text in (asked, *values)) and TRANSCRIPT_TURN.match(asked):
            # The prompt is a transcript, which each side continues or repeats.
            values = [side if side.strip().startswith(asked.strip()) else asked + side for side in values]
            prompt = []
        else:
            prompt = self._prompt(row)
        as_transcript = not prompt or _transcripts_repeat(prompt, values)
        chosen, rejected = (self._side(value, as_transcript) for value in values)
        if any(turns and turns[0].role != "assistant" for turns in (chosen, rejected)):
            return _parted_conversations(prompt, chosen, rejected)
        has_prompt_field = any(name in row for name in self._names["prompt"])
        if prompt or has_prompt_field or len(chosen) != 1 or len(rejected) != 1:
            return prompt, chosen, rejected
        self.notes.setdefault(
            "Rows have no prompt, so the common start of chosen and rejected is taken for it. "
            "If a field holds it, set 'data.fields={prompt: NAME}'",
            where,
        )
        return _parted_texts(chosen[0].content, rejected[0].content)

    def _prompt(self, row: dict[str, Any]) -> list[Turn]:
        prompt = self._one(row, "prompt")
        if self._spells_turns(prompt):
            return self._turns(prompt)
        if prompt or self._filled(row, "context"):
            return self._asked(row)
        messages = self._one(row, "messages")
        return self._turns(messages) if messages else []

    def _side(self, value: Any, as_transcript: bool) -> list[Turn]:
        if self._spells_turns(value):
            value = parse_cell(value)
        if isinstance(value, list | dict):
            return self._turns(value if isinstance(value, list) else [value])
        text = cell_text(value, "chosen or rejected")
        transcript = "\n\n" + text.lstrip()
        if not (as_transcript and TRANSCRIPT_TURN.match(transcript)):
            return [_answer(text)]
        pieces = [piece.strip() for piece in TRANSCRIPT_TURN.split(transcript)]
        turns = zip(pieces[1::2], pieces[2::2], strict=True)
        return [Turn("user", said) if speaker == "Human" else _answer(said) for speaker, said in turns]

    def _spells_turns(self, value: Any) -> bool:
        """Whether a spreadsheet's cell holds a list of turns, or the assistant's turn. Other JSON is text."""
        if not isinstance(value, str) or not (opening := TURNS_IN_A_CELL.match(value)):
            return False
        role_key = re.escape(self.fields.get("role", "role"))
        speaker = re.search(rf"""["'](?:role|from|{role_key})["']\s*:\s*["']([^"']*)""", value, re.IGNORECASE)
        if speaker is None:
            return False
        return bool(opening["list"]) or role_of(field_name(speaker[1]), self.fields) == "assistant"

    def _side_name(self, names: list[str], side: str) -> str:
        known = (self.fields[side],) if side in self.fields else SIDES[side]
        return next((name for name in known if name in names), "")

    def _encoder(self, writer: StoreWriter, tokenizer: Tokenizer) -> Encoder:
        if self.documents_per_example == 2:
            return PairEncoder(writer, tokenizer, self.skip_bad_rows, self.system)
        writer.note("These are preference pairs, of which only the chosen answers are used", str(self))
        return super()._encoder(writer, tokenizer)


def _answer(text: str) -> Turn:
    return Turn("assistant", text, bool(text.strip()))


def _occurs_in(text: str, whole: str) -> bool:
    """Word for word, whatever the white space."""
    words, all_words = (" ".join(WORD.findall(each)) for each in (text, whole))
    return f" {words} " in f" {all_words} "


def _repeats(turn: Turn, earlier: Turn) -> bool:
    return turn.role == earlier.role and _occurs_in(earlier.content, turn.content)


def _transcripts_repeat(prompt: list[Turn], sides: list[Any]) -> bool:
    """Beside a prompt, a side that starts with "Human:" is just an answer, unless it holds the prompt again."""
    if not all(isinstance(side, str) and side.lstrip().startswith("Human:") for side in sides):
        return False
    questions = [turn.content.strip() for turn in prompt if turn.role == "user"]
    spelled = [each if each.startswith("Human:") else f"Human: {each} Assistant:" for each in questions]
    return all(_occurs_in(each, side) for each in spelled for side in sides)


def _parted_conversations(prompt: list[Turn], chosen: list[Turn], rejected: list[Turn]) -> Parts:
    """The turns that both start with are context."""
    pairs = zip(map(message_of, chosen), map(message_of, rejected), strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    if prompt in (chosen, rejected):  # a `messages` field may be one side again
        prompt = []
    return _joined(prompt, chosen[:shared]), chosen[shared:], rejected[shared:]


def _joined(prompt: list[Turn], context: list[Turn]) -> list[Turn]:
    """The prompt and then the context, without saying twice what the context repeats of the prompt."""
    if context and context[0].role == "system":
        rest = [turn for turn in prompt if not _repeats(context[0], turn)]
        return [context[0], *_joined(rest, context[1:])]
    if all(any(_repeats(other, turn) for other in context) for turn in prompt):
        return context
    for overlap in range(min(len(prompt), len(context)), 0, -1):
        if all(map(_repeats, context, prompt[-overlap:])):
            return prompt[:-overlap] + context
    return prompt + context


def _parted_texts(chosen: str, rejected: str) -> Parts:
    """Two texts without a prompt: it is their common start, up to the last whole word."""
    common = re.match(r".*\s", shared_start(chosen, rejected), re.DOTALL)
    start = common.end() if common else 0
    return [Turn("user", chosen[:start].strip())], [_answer(chosen[start:])], [_answer(rejected[start:])]


class PairEncoder(ChatEncoder):
    """Two documents for each pair, the chosen one first."""

    def conversations_of(self, record: Record) -> list[str | list[Turn]]:
        assert isinstance(record, Pair)
        return [record.content, record.rejected]

    def add(self, split: str, record: Record, sequences: list[list[Encoded]]) -> None:
        chosen, rejected = sequences
        if len(chosen) == len(rejected) == 1:
            self.writer.add_pair(split, chosen[0], rejected[0], record.domain, record.where)
        else:
            self.writer.drop(split, "the chat template does not keep an answer in one sequence", record.where)
