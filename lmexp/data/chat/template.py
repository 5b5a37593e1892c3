"""Conversations to tokens through a model's chat template, and which of those tokens are answers."""

import json
import re
import uuid
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import jinja2
import numpy as np
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lmexp.checks import UserError
from lmexp.data.records import BadRow, Turn

END_OF_TURN = "<|endofturn|>"
CHAT_TOKENS = ("<|user|>", "<|assistant|>", END_OF_TURN, "<|system|>")
DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>\\n' + message['content'] + '<|endofturn|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
# Templates trim a content's ends and look for reasoning tags, so those stay visible to them.
VISIBLE_TAGS = re.compile(r"(</?think>)")
GENERATION_MARKER = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
# Templates that print today's date would give other tokens tomorrow.
TEMPLATE_DATE = datetime(2025, 1, 1)


class Rendered(NamedTuple):
    text: str  # the template's own special tokens are spelled by their aliases
    answers: list[tuple[int, int]]  # character spans, each through its end-of-turn token


class ChatTemplate:
    """Renders with sentinels in place of the contents, to learn where each one lies.

    Special tokens in the template's own text are then renamed to aliases that no user can spell. One pass
    of the tokenizer gives the ids that transformers gives, but the same spelling in a content stays text.
    """

    def __init__(self, source: str, backend: tokenizers.Tokenizer, named_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **style: json.dumps(
            value, **{"ensure_ascii": False} | style
        )
        environment.globals.update(named_tokens, raise_exception=_refuse, strftime_now=TEMPLATE_DATE.strftime)
        source = GENERATION_MARKER.sub(lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], source)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template has an error in line {error.lineno}: {error.message}"
            ) from None

        self._backend = backend
        self._secret = f"\ue000{uuid.uuid4().int % 10**12}"
        added = backend.get_added_tokens_decoder()
        self._specials = {token.content: (index, token) for index, token in added.items() if token.special}
        longest_first = sorted(self._specials, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._sentinel = re.compile(rf"{self._secret}:(\d+)\ue001")
        self._closing = re.compile(rf"\s*{self._secret}=(\d+)\ue001")
        self._eos = named_tokens.get("eos_token", "")

    @cached_property
    def end_of_turn_id(self) -> int | None:
        try:
            text, [(_, end)] = self.render([Turn("user", "a"), Turn("assistant", "b")])
        except BadRow as error:
            raise UserError(f"The model cannot hold a simple conversation: {error}.") from None
        closings = self._closing.findall(text[:end])
        return int(closings[-1]) if closings and text[end - 1] == "\ue001" else None

    def encode_prompt(self, turns: Sequence[Turn]) -> list[int]:
        """The conversation so far and the opening of the assistant's turn."""
        try:
            [(ids, _)] = self.encode([self.render(turns, add_generation_prompt=True)])
        except BadRow as error:
            raise UserError(f"This conversation cannot be a prompt: {error}.") from None
        return ids.tolist()

    def encode(self, conversations: Sequence[Rendered]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Token ids, and a mask of those that overlap an answer."""
        encoder, real_ids = self._encoder
        encodings = encoder.encode_batch([text for text, _ in conversations], add_special_tokens=False)
        encoded = []
        for (_, answers), encoding in zip(conversations, encodings, strict=True):
            starts, ends = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T
            supervised = np.zeros(len(starts), dtype=bool)
            for start, end in answers:
                supervised |= (ends > start) & (starts < end)
            encoded.append((real_ids[encoding.ids], supervised))
        return encoded

    def render(self, turns: Sequence[Turn], add_generation_prompt: bool = False) -> Rendered:
        hidden: list[tuple[int, str]] = []  # the turn and the text behind each sentinel

        def hide(index: int, text: str) -> str:
            core = text.strip()
            if not core or VISIBLE_TAGS.fullmatch(text):
                return text
            hidden.append((index, core))
            return text.replace(core, f"{self._secret}:{len(hidden) - 1}\ue001", 1)

        messages = [
            {
                "role": turn.role,
                "content": "".join(hide(index, text) for text in VISIBLE_TAGS.split(turn.content)),
            }
            for index, turn in enumerate(turns)
        ]
        try:
            skeleton = self._template.render(messages=messages, add_generation_prompt=add_generation_prompt)
        except (jinja2.TemplateError, TypeError) as error:
            raise BadRow(f"the chat template refuses it ({error})") from None

        text, spans = "", dict[int, tuple[int, int]]()
        for position, piece in enumerate(self._sentinel.split(self._aliased(skeleton))):
            if position % 2:
                index, piece = hidden[int(piece)]
                start = (
                    spans[index][0] if index in spans else _content_start(text, turns[index].content, piece)
                )
                spans[index] = start, len(text) + len(piece)
            text += piece
        if lost := [index for index, _ in hidden if index not in spans]:
            raise BadRow(f"the chat template leaves out a {turns[lost[0]].role} turn")

        answers = []
        for index, (start, end) in spans.items():
            if turns[index].role == "assistant" and turns[index].supervised and not add_generation_prompt:
                if closing := self._closing.match(text, end):
                    end = closing.end()
                elif index == len(turns) - 1:  # a template without an end-of-turn token
                    text += self._aliased(self._eos)
                    end = len(text)
                answers.append((start, end))
        return Rendered(text, answers)

    def _aliased(self, text: str) -> str:
        return self._special.sub(lambda match: f"{self._secret}={self._specials[match[0]][0]}\ue001", text)

    @cached_property
    def _encoder(self) -> tuple[tokenizers.Tokenizer, np.ndarray]:
        """A tokenizer that knows the aliases, and the real id of each of its ids."""
        encoder = tokenizers.Tokenizer.from_str(self._backend.to_str())
        encoder.encode_special_tokens = True
        encoder.post_processor = None  # it may trim the offsets
        aliases = {
            index: tokenizers.AddedToken(
                self._aliased(text), lstrip=old.lstrip, rstrip=old.rstrip, normalized=False
            )
            for text, (index, old) in self._specials.items()
        }
        encoder.add_tokens(list(aliases.values()))
        real_ids = np.arange(max(encoder.get_vocab().values()) + 1)
        for index, alias in aliases.items():
            real_ids[encoder.token_to_id(alias.content)] = index
        return encoder, real_ids


def _content_start(before: str, content: str, core: str) -> int:
    """Where a turn starts: at what precedes its first hidden text, if the template kept that."""
    lead = content[: content.index(core)]
    return len(before) - len(lead) if before.endswith(lead) else len(before)


def _refuse(message: str) -> Any:
    raise jinja2.TemplateError(message)
