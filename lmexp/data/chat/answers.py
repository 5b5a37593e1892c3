"""A conversation as training examples. Each answer follows the very tokens that inference gives at its turn.

For each answer the template renders the prompt, and the conversation through that answer. Answers share an
example for as long as each prompt continues the text before it. Where a template rewrites earlier turns, a
new example begins.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lmexp.data.chat.messages import (
    END_THINK,
    THINK,
    Message,
    final_answer,
    reasoning_of,
    without_reasoning,
)
from lmexp.data.chat.template import LANDMARK, ChatTemplate, shared_start
from lmexp.data.records import BadRow

SEPARATOR = "\x01"  # merges with nothing, so the text after it is tokenized as a continuation
LOST_REASONING = (
    "The chat template has no place for an answer's reasoning, so that is not trained on. "
    "Name another with tokenizer.chat_template, or switch it on in tokenizer.template_args"
)
LOST_TOOLS = "The chat template does not show a row's tools. Name another with tokenizer.chat_template"

Encoded = tuple[np.ndarray, np.ndarray]  # token ids, and a mask of the answers


class Exchange(NamedTuple):
    context: str
    answer: str  # through its end token
    after: str  # the control token that `context` follows, if it does not start the example


@dataclass
class Example:
    exchanges: list[Exchange] = field(default_factory=list)
    text: str = ""


class Conversation:
    def __init__(
        self, template: ChatTemplate, messages: Sequence[Message], arguments: dict[str, Any] | None = None
    ) -> None:
        self.template = template
        self.messages = template.prepare(messages)
        self.variables = template.escaped(arguments or {})
        self.notes: set[str] = set()
        self._whole = template.render(self.messages, self.variables)

    def examples(self, supervised: Sequence[int]) -> list[Example]:
        """`supervised` has the indices of the answers to learn."""
        examples: list[Example] = []
        checked, end_token = 0, ""
        for index in supervised:
            prompt = self._prompt(index)
            if prompt is None:
                continue
            self.template.check_shown(self.messages[:index], self.variables, prompt, checked)
            if self.variables.get("tools") and not examples:
                self._check_tools(index, prompt)
            if not examples or not prompt.startswith(examples[-1].text):
                examples.append(Example())
                end_token = ""
            example = examples[-1]
            answer, own_end = self._ended(self._answer(index, prompt))
            example.exchanges.append(Exchange(prompt[len(example.text) :], answer, end_token))
            example.text = prompt + answer
            checked, end_token = index, own_end
        if examples and self._whole.startswith(examples[-1].text):
            examples[-1].exchanges.append(Exchange(self._whole[len(examples[-1].text) :], "", end_token))
        return examples

    def _prompt(self, index: int) -> str | None:
        """None for a greeting that opens the conversation, if the template cannot ask for one."""
        if index:
            return self.template.render(self.messages[:index], self.variables, add_generation_prompt=True)
        with suppress(BadRow):
            prompt = self.template.render([], self.variables, add_generation_prompt=True)
            return prompt if prompt and self._whole.startswith(prompt) else None
        return None

    def _answer(self, index: int, prompt: str) -> str:
        """What the model should write after `prompt`."""
        message = self.messages[index]
        reasoning = reasoning_of(message)
        answer, fits_prompt = self._turn(index, message, prompt)
        if fits_prompt and reasoning in answer:
            return answer

        # The template drops the reasoning, or its prompt opens or closes a block that its turn lacks.
        if reasoning:
            answer, fits_prompt = self._turn(index, without_reasoning(message), prompt)
        content = message.get("content") or ""
        inline = content.removesuffix(final_answer(content))
        if prompt.rstrip().endswith(THINK):
            thought = inline.split(THINK, 1)[-1].lstrip("\n") or f"{reasoning}\n{END_THINK}\n\n"
            return thought + final_answer(answer)
        if inline and fits_prompt and not prompt.rstrip().endswith(END_THINK):
            return inline + final_answer(answer)
        if reasoning:
            self.notes.add(LOST_REASONING)
        return answer

    def _turn(self, index: int, message: Message, prompt: str) -> tuple[str, bool]:
        """The message as the template writes a last turn, and whether that continues the prompt's ending."""
        history = self.messages[:index]
        is_whole = message is self.messages[-1]
        text = self._whole if is_whole else self.template.render([*history, message], self.variables)
        self._check_answer_shown(history, message, text)
        if text.startswith(prompt):
            return text[len(prompt) :], True

        # They differ earlier on, so compare what follows the turn before.
        if history:
            content = history[-1].get("content") or ""
            marked = content.rstrip() + LANDMARK + content[len(content.rstrip()) :]
            history = [*history[:-1], history[-1] | {"content": marked}]
        opening = self.template.render(history, self.variables, True).rpartition(LANDMARK)[2]
        turn = self.template.render([*history, message], self.variables).rpartition(LANDMARK)[2]
        if opening == prompt or not prompt.endswith(opening) or not text.endswith(turn):
            raise BadRow(
                "the chat template's prompt does not lead into its answer; name another with tokenizer.chat_template"
            )
        shared = shared_start(opening, turn)
        return turn[len(shared) :], shared == opening

    def _ended(self, answer: str) -> tuple[str, str]:
        """The answer through its end token, and that token."""
        closing = self.template.closing
        if closing.token in closing.text and answer.endswith(closing.text):
            return answer.removesuffix(closing.text.partition(closing.token)[2]), closing.token
        for token in self.template.control_tokens:  # a tool call may have an ending of its own
            if answer.rstrip().endswith(token):
                return answer.rstrip(), token
        return answer + closing.token, closing.token

    def _check_answer_shown(self, history: list[Message], message: Message, text: str) -> None:
        if final_answer(message.get("content") or "").strip() in text:
            return
        if self.template.render([*history, message | {"content": "probe"}], self.variables) == text:
            self.notes.add(
                "The chat template leaves out the text of some answers. Name another with tokenizer.chat_template"
            )

    def _check_tools(self, index: int, prompt: str) -> None:
        with suppress(BadRow):
            if self.template.render(self.messages[:index], self.variables | {"tools": None}, True) == prompt:
                self.notes.add(LOST_TOOLS)


def encode_examples(template: ChatTemplate, examples: Sequence[Example]) -> Iterator[list[Encoded]]:
    """For each example, one sequence. Or several, if a later prompt has other tokens for an earlier answer."""
    exchanges = [exchange for example in examples for exchange in example.exchanges]
    # No token reaches across a control token, so each exchange can be encoded by itself.
    texts = [after + context + ending for context, answer, after in exchanges for ending in ("", answer)]
    distinct = list(dict.fromkeys(texts))
    ids = dict(zip(distinct, template.encode(distinct), strict=True))
    for example in examples:
        sequences: list[Encoded] = []
        tokens: list[int] = []
        supervised: list[bool] = []
        for context, answer, after in example.exchanges:
            repeated = 1 if after else 0
            prompt, joined = ids[after + context][repeated:], ids[after + context + answer][repeated:]
            if joined[: len(prompt)] == prompt:
                supervised += [False] * len(prompt) + [True] * (len(joined) - len(prompt))
            else:  # a token reaches across the answer's start, as it will in later prompts but not in this one
                separator, continued = template.encode([SEPARATOR, SEPARATOR + answer])
                learned = continued[len(separator) :]
                mask = supervised + [False] * len(prompt) + [True] * len(learned)
                sequences.append((np.array(tokens + prompt + learned), np.array(mask)))
                supervised = [False] * (len(tokens) + len(joined))
            tokens += joined
        if any(supervised):
            sequences.append((np.array(tokens), np.array(supervised)))
        yield sequences
