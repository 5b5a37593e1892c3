"""A model's chat template: messages to text, and text to the tokens that transformers would give."""

import itertools
import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers

from lmexp.checks import UserError
from lmexp.data.chat.messages import CALL_FORMS, Message, normalized
from lmexp.data.chat.sandbox import Sandbox
from lmexp.data.records import BadRow

END_OF_TURN = "<|endofturn|>"
CHAT_TOKENS = ("<|user|>", "<|assistant|>", END_OF_TURN, "<|system|>")
DEFAULT_TEMPLATE = (
    "{% if tools %}{{ '<|system|>\\nTools: ' + tools | tojson + '<|endofturn|>\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>\\n' }}"
    "{% if 'reasoning_content' in message and message['reasoning_content'] %}"
    "{{ '<think>\\n' + message['reasoning_content'] + '\\n</think>\\n\\n' }}"
    "{% endif %}"
    "{{ message['content'] or '' }}"
    "{% if 'tool_calls' in message and message['tool_calls'] %}{% for call in message['tool_calls'] %}"
    "{% if message['content'] or not loop.first %}{{ '\\n' }}{% endif %}"
    "{{ '<tool_call>\\n{\"name\": ' + call['function']['name'] | tojson }}"
    "{{ ', \"arguments\": ' + call['function']['arguments'] | tojson + '}\\n</tool_call>' }}"
    "{% endfor %}{% endif %}"
    "{{ '<|endofturn|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
# Data sets write these in a turn's text and mean the tokens. None of them starts or ends a turn.
CONTENT_TAGS = re.compile(r"</?(think|tool_call|tool_response)>")
# A Unicode noncharacter. Inside a token's spelling it hides the token, and the tokenizer then drops it.
ESCAPE = "\ufdd0"
LANDMARK = "\ufdd1"  # a Unicode noncharacter, to find a turn's end in the rendered text
TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)
PROBE: list[Message] = [
    {"role": "user", "content": "probe1"},
    {"role": "assistant", "content": "probe2"},
    {"role": "user", "content": "probe3"},
]


class Closing(NamedTuple):
    """What a template writes after an answer."""

    text: str
    token: str  # that ends the turn. If `text` lacks it, training adds it.


class ChatTemplate:
    """It sees each message whole. Only the spelling of a control token in one is escaped, and stays text."""

    def __init__(
        self, source: str, backend: tokenizers.Tokenizer, named_tokens: dict[str, str], stops: Collection[str]
    ) -> None:
        """`stops` are the tokens that the model is declared to end with, the preferred one first."""
        self._sandbox = Sandbox(source, named_tokens)
        self._backend, self._stops = backend, list(stops)
        self._added = {token.content: token for token in backend.get_added_tokens_decoder().values()}

    def reads(self, name: str) -> bool:
        """Whether the template mentions this variable, or this field of a message."""
        return name in self._sandbox.names

    def encode_prompt(
        self, messages: Sequence[Message], arguments: dict[str, Any] | None = None
    ) -> list[int]:
        return self.encode([self.prompt_text(messages, arguments)])[0]

    def prompt_text(self, messages: Sequence[Message], arguments: dict[str, Any] | None = None) -> str:
        """The conversation so far and the opening of the assistant's turn. `arguments` may hold `tools`."""
        try:
            return self.render_prompt(messages, arguments)
        except BadRow as error:
            raise UserError(f"This conversation cannot be a prompt: {error}.") from None

    def render_prompt(self, messages: Sequence[Message], arguments: dict[str, Any] | None) -> str:
        """The same for a row of data, whose reader says where it is if it is refused."""
        prepared = self.prepare(messages)
        variables = self.escaped(arguments or {})
        text = self.render(prepared, variables, add_generation_prompt=True)
        answers = [index for index, each in enumerate(prepared) if each["role"] == "assistant"]
        self.check_shown(prepared, variables, text, first=max(answers, default=0))
        return text

    def continued_text(self, messages: Sequence[Message], arguments: dict[str, Any] | None = None) -> str:
        """The conversation up to the end of its last message's content, which the model then goes on with."""
        try:
            *earlier, last = self.prepare(messages)
            marked = last | {"content": (last.get("content") or "") + LANDMARK}
            text = self.render([*earlier, marked], self.escaped(arguments or {}))
            if LANDMARK not in text:
                raise BadRow("the chat template leaves out its last message")
        except BadRow as error:
            raise UserError(f"This conversation cannot be continued: {error}.") from None
        return text.rpartition(LANDMARK)[0]

    def prepare(self, messages: Sequence[Message]) -> list[Message]:
        """As `render` takes them."""
        prepared = (self.escaped(normalized(message)) for message in messages)
        return [self._with_calls_shown(each) if each.get("tool_calls") else each for each in prepared]

    def render(
        self, messages: Sequence[Message], variables: dict[str, Any], add_generation_prompt: bool = False
    ) -> str:
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return self._sandbox.render({"tools": None, "documents": None, **variables, **given})
        except UserError:
            raise
        except Exception as error:  # a template can raise whatever Python's operators do
            raise BadRow(f"the chat template refuses it ({error})") from None

    def check_shown(
        self, messages: list[Message], variables: dict[str, Any], prompt: str, first: int
    ) -> None:
        """Refuse a prompt that lacks one of the messages from `first` on."""
        for index, message in enumerate(messages[first:], start=first):
            content = (message.get("content") or "").strip()
            if message["role"] == "assistant" or content in prompt:
                continue
            changed = [*messages[:index], message | {"content": "probe"}, *messages[index + 1 :]]
            if self.render(changed, variables, add_generation_prompt=True) == prompt:
                raise BadRow(
                    f"the chat template leaves out a {message['role']} turn; name another with tokenizer.chat_template"
                )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self._encoder.encode_batch_fast(texts, add_special_tokens=False)]

    def escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            while self._control_spelling.search(value):
                value = self._control_spelling.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], value)
            return value
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(entry) for key, entry in value.items()}
        return [self.escaped(entry) for entry in value] if isinstance(value, list) else value

    @cached_property
    def closing(self) -> Closing:
        last = self._probe(PROBE[:2]).rpartition("probe2")[2]
        between = self._probe(PROBE).rpartition("probe2")[2].partition("probe3")[0]
        always = shared_start(last, between)
        following = [token for token in self._tokens_in(between)[:1] if between.lstrip().startswith(token)]
        candidates = [
            *(token for token in self._tokens_in(always) if token in self._stops),
            *self._tokens_in(last),
            *(token for token in following if token in self._stops),  # GLM ends with the next turn's opening
            *self._stops,
        ]
        return Closing(last, candidates[0])

    @cached_property
    def end_of_turn_id(self) -> int:
        return self.id_of(self.closing.token)

    def id_of(self, marker: str) -> int:
        index = self._backend.token_to_id(marker)
        assert index is not None
        return index

    @cached_property
    def sample(self) -> str:
        """The text of a few simple conversations, which shows the template's own markers."""
        texts = [self._probe(PROBE[:2]), self._probe(PROBE, add_generation_prompt=True)]
        with suppress(BadRow):
            texts.append(self.render([{"role": "system", "content": "probe0"}, *PROBE], {}))
        return "\n".join(texts)

    @cached_property
    def markers(self) -> list[str]:
        """The added tokens that give a conversation its structure, with the special flag or without."""
        return list(dict.fromkeys([*self._tokens_in(self.sample), self.closing.token]))

    @cached_property
    def control_tokens(self) -> tuple[str, ...]:
        special = [text for text, token in self._added.items() if token.special]
        return tuple(
            text for text in dict.fromkeys(self.markers + special) if not CONTENT_TAGS.fullmatch(text)
        )

    def _probe(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        try:
            return self.render(messages, {}, add_generation_prompt)
        except BadRow as error:
            raise UserError(f"The model cannot hold a simple conversation: {error}.") from None

    def _tokens_in(self, text: str) -> list[str]:
        """Some vocabularies have runs of white space among their added tokens. Those mark nothing."""
        candidates = [token for token in self._added if token.strip() and token in text]
        return [token for token in any_of(candidates).findall(text) if not CONTENT_TAGS.fullmatch(token)]

    def _with_calls_shown(self, message: Message) -> Message:
        """Some templates show a turn's calls only if it has no text."""
        content = message.get("content")
        return self._call_forms["probe2" if content else content](message)

    @cached_property
    def _call_forms(self) -> dict[str | None, Callable[[Message], Message]]:
        return {content: self._call_form(content) for content in (None, "", "probe2")}

    def _call_form(self, content: str | None) -> Callable[[Message], Message]:
        function = {"name": "probe4", "arguments": {"key": "probe5"}}
        call = {"id": "a" * 9, "type": "function", "function": function}
        message = normalized({"role": "assistant", "content": content, "tool_calls": [call]})
        for form in CALL_FORMS[:-1]:
            with suppress(BadRow):
                if "probe5" in self.render([PROBE[0], form(message)], {}):
                    return form
        return CALL_FORMS[-1]

    @cached_property
    def _control_spelling(self) -> re.Pattern[str]:
        return any_of([token for token in self.control_tokens if len(token) > 1])

    @cached_property
    def _encoder(self) -> tokenizers.Tokenizer:
        description = json.loads(self._backend.to_str())
        for token in description["added_tokens"]:
            if token["content"] in self.control_tokens:
                token["normalized"] = False  # or it would be found again once ESCAPE is dropped
        encoder = tokenizers.Tokenizer.from_str(json.dumps(description))
        own = [encoder.normalizer] if encoder.normalizer else []
        encoder.normalizer = normalizers.Sequence([normalizers.Replace(ESCAPE, ""), *own])
        return encoder


def shared_start(first: str, second: str) -> str:
    """It never ends inside a tag such as <think>."""
    pairs = zip(TAG_OR_CHARACTER.findall(first), TAG_OR_CHARACTER.findall(second), strict=False)
    return "".join(piece for piece, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def with_defaults(source: str, arguments: dict[str, Any]) -> str:
    """The template with these values built in, so that every program which loads it prompts alike."""
    lines = []
    for name, value in arguments.items():
        if not (name.isidentifier() and re.search(rf"\b{name}\b", source)):
            raise UserError(
                f"tokenizer.template_args: the chat template has no variable {name!r}. Remove it."
            )
        literal = json.dumps(value) if isinstance(value, bool) else repr(value)
        lines.append(
            f"{{%- if {name} is not defined or {name} is none %}}{{%- set {name} = {literal} %}}{{%- endif %}}\n"
        )
    return "".join(lines) + source
