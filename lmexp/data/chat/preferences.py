"""`data=preferences`: a prompt with a chosen and a rejected answer, from rows in the shapes that people have."""

import re
from dataclasses import dataclass, field
from typing import Any

from lmexp.data.chat.answers import Encoded, encode_examples
from lmexp.data.chat.source import PARTS, ChatData, as_context, template_args_of
from lmexp.data.chat.template import shared_start
from lmexp.data.readers.file_source import Unusable, found_fields
from lmexp.data.readers.tables.cells import cell_text, parse_cell
from lmexp.data.records import BadRow, Record, Rejected, Turn, message_of
from lmexp.data.store.encode import ChatEncoder, Encoder, Placed
from lmexp.data.store.writer import StoreWriter
from lmexp.data.tokenizer import Tokenizer

SIDES = {"chosen": ("chosen", "chosen_response"), "rejected": ("rejected", "rejected_response")}
TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")  # as hh-rlhf writes them
TURNS_IN_A_CELL = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']""")


@dataclass(slots=True)
class Pair(Record):
    """`content` is the conversation with the chosen answer. The turns before the answer are context only."""

    rejected: list[Turn] = field(default_factory=list)  # the same with the other answer
    prompt_turns: int = 0

    def content_hash(self) -> int:
        """Of the prompt, so that no validation prompt is trained on."""
        return Record(self.content[: self.prompt_turns]).content_hash()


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
        system = cell_text(self._one(row, "system"), "system")
        if system and not any(turn.role == "system" for turn in prompt):
            prompt.insert(0, Turn("system", system))
        if not any(turn.role == "user" and turn.content.strip() for turn in prompt):
            raise Unusable("empty prompt")
        if not all(answer and answer[0].role == "assistant" for answer in (chosen, rejected)):
            raise Unusable("the two conversations do not part at an answer")
        if not all(answer[0].supervised for answer in (chosen, rejected)):
            raise Unusable("empty answer")
        context = [as_context(turn) for turn in prompt]
        return Pair(
            context + chosen, domain, where, True, template_args_of(row), context + rejected, len(context)
        )

    def _parts(self, row: dict[str, Any], where: str) -> tuple[list[Turn], list[Turn], list[Turn]]:
        """The prompt and the two answers. A side may be an answer, or a whole conversation."""
        values = [row[self._side_name(list(row), side)] for side in SIDES]
        prompt = self._prompt(row)
        if values[0] == values[1]:
            raise Unusable("the chosen and the rejected answer are the same")
        if prompt and isinstance(asked := self._one(row, "prompt"), str) and TRANSCRIPT_TURN.match(asked):
            values = [asked + value if isinstance(value, str) else value for value in values]
        chosen, rejected = (self._side(value, side) for value, side in zip(values, SIDES, strict=True))
        if any(turns and turns[0].role != "assistant" for turns in (chosen, rejected)):
            same = [
                message_of(one) == message_of(other) for one, other in zip(chosen, rejected, strict=False)
            ]
            shared = [*same, False].index(False)
            return chosen[:shared], chosen[shared:], rejected[shared:]
        has_prompt_field = any(name in row for name in self._names("prompt"))
        if prompt or has_prompt_field or len(chosen) != 1 or len(rejected) != 1:
            return prompt, chosen, rejected
        self.notes.setdefault(
            "Rows have no prompt, so the common start of chosen and rejected is taken for it. "
            "If a field holds it, set 'data.fields={prompt: NAME}'",
            where,
        )
        return _parted(chosen[0].content, rejected[0].content)

    def _prompt(self, row: dict[str, Any]) -> list[Turn]:
        prompt = self._one(row, "prompt")
        if isinstance(prompt, str) and TURNS_IN_A_CELL.match(prompt):
            return self._turns(prompt)
        if prompt or self._filled(row, "context"):
            return self._asked(row)
        messages = self._one(row, "messages")
        return self._turns(messages) if messages else []

    def _side(self, value: Any, side: str) -> list[Turn]:
        if isinstance(value, str) and TURNS_IN_A_CELL.match(value):
            value = parse_cell(value)
        if isinstance(value, list | dict):
            return self._turns(value if isinstance(value, list) else [value])
        text = cell_text(value, side)
        if not TRANSCRIPT_TURN.match(transcript := "\n\n" + text.lstrip()):
            return [_answer(text)]
        speakers, contents = (TRANSCRIPT_TURN.split(transcript)[start::2] for start in (1, 2))
        turns = zip(speakers, map(str.strip, contents), strict=True)
        return [
            Turn("user", content) if speaker == "Human" else _answer(content) for speaker, content in turns
        ]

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


def _parted(chosen: str, rejected: str) -> tuple[list[Turn], list[Turn], list[Turn]]:
    """Two texts without a prompt: it is their common start, up to the last whole word."""
    common = re.match(r".*\s", shared_start(chosen, rejected), re.DOTALL)
    start = common.end() if common else 0
    return [Turn("user", chosen[:start].strip())], [_answer(chosen[start:])], [_answer(rejected[start:])]


class PairEncoder(ChatEncoder):
    """Two documents for each pair, the chosen one first."""

    def write_group(self, group: list[Placed]) -> None:
        owners, examples = [], []
        for split, pair in group:
            assert isinstance(pair, Pair)
            try:
                sides = [self._examples(side, pair) for side in (pair.content, pair.rejected)]
            except BadRow as error:
                self.reject(split, Rejected(pair.where, str(error)))
                continue
            owners.append((split, pair, list(map(len, sides))))
            examples += [example for side in sides for example in side]
        encoded = encode_examples(self.tokenizer.template, examples)
        for split, pair, counts in owners:
            sequences: list[list[Encoded]] = [
                [each for _ in range(count) for each in next(encoded)] for count in counts
            ]
            if list(map(len, sequences)) == [1, 1]:
                self.writer.add_pair(split, sequences[0][0], sequences[1][0], pair.domain, pair.where)
            else:
                self.writer.drop(
                    split, "the chat template does not keep an answer in one sequence", pair.where
                )
