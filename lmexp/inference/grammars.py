"""The forms that an answer can be held to, JSON by a schema and tool calls, as llguidance's grammars."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from lmexp.checks import UserError
from lmexp.data.chat.messages import END_THINK, THINK
from lmexp.data.tokenizer import Tokenizer
from lmexp.runtime.files import read_json

Schema = dict[str, Any]
CALL, END_CALL = "<tool_call>", "</tool_call>"
# Either compact or indented JSON, but never enough white space for a small model to get lost in.
SPACING = {"whitespace_pattern": r" |\n( {0,16}|\t{0,4})"}
ANY = r"(.|\n)*"


@dataclass(frozen=True)
class Grammar:
    """Matchers that have read nothing. A sequence works on a copy of one."""

    direct: LLMatcher  # the answer alone
    opening: LLMatcher  # reasoning between both tags, and then the answer
    opened: LLMatcher  # the rest of a reasoning whose first tag is in the prompt, and the answer
    tokens: int  # in the vocabulary
    end_ids: frozenset[int]


@dataclass(frozen=True)
class Calls:
    tools: Mapping[str, Schema]  # the parameters of each, by its name
    is_required: bool
    is_single: bool


class Grammars:
    """Compiles grammars for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        ends = sorted(index for index in self._tokenizer.stop_ids if index < len(self._tokenizer))
        try:
            return LLTokenizer(self._tokenizer.backend.to_str(), len(self._tokenizer), ends)
        except ValueError as error:
            raise UserError(f"A schema cannot be enforced with this model's tokenizer: {error}.") from None

    def compile(self, schema: Schema | None = None, calls: Calls | None = None) -> Grammar:
        """For an answer that follows the schema, or else is text, or that makes calls."""
        rules = [r"SPACE: /[ \n]{1,2}/", f"TEXT: /{ANY}/"]
        if calls:
            rules += self._call_rules(calls)
        if calls and calls.is_required:
            rules.append(f"answer: SPACE? (call | {self._tag(CALL)} calls)")
        elif schema is None:
            rules += ["answer: TEXT | said calls", *self._text_through("said", CALL)]
        else:
            rules.append(f"value: {self._json(schema, 'The schema')}")
            rules.append(
                f"answer: SPACE? (value | {self._tag(CALL)} calls)" if calls else "answer: SPACE? value"
            )
        rules += self._text_through("thought", END_THINK)
        # A call's tag may start with the same token as the think tag, so with tools both stay possible.
        reasoning = f"({self._tag(THINK)} thought)" + ("?" if calls else "")
        starts = "answer", f"{reasoning} answer", "thought answer"
        direct, opening, opened = (self._matcher([f"start: {each}", *rules], "The schema") for each in starts)
        return Grammar(direct, opening, opened, len(self._tokenizer), self._tokenizer.stop_ids)

    def _call_rules(self, calls: Calls) -> Iterator[str]:
        """`calls` is what follows the first opening tag."""
        one = f"SPACE? call SPACE? {self._tag(END_CALL)}"
        yield f"calls: {one}" if calls.is_single else f"calls: {one} (SPACE? {self._tag(CALL)} {one})*"
        yield "call: " + " | ".join(f"call_{index}" for index in range(len(calls.tools)))
        for index, (name, parameters) in enumerate(calls.tools.items()):
            head = json.dumps('{"name": ' + json.dumps(name) + ', "')
            yield f'call_{index}: {head} ("arguments" | "parameters") "\\": " arguments_{index} "}}"'
            arguments = self._json({"type": "object", **parameters}, f"The schema of the tool {name[:60]}")
            yield f"arguments_{index}: {arguments}"

    def _json(self, schema: Schema, name: str) -> str:
        if not isinstance(schema, dict):
            raise UserError(f'{name} should be a JSON Schema, such as {{"type": "object"}}.')
        try:
            rule = "%json " + json.dumps(schema | {"x-guidance": SPACING})
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"{name} is not JSON: {error}.") from None
        self._matcher([f"start: {rule}"], name)
        if _counts_free_keys(schema):
            raise UserError(
                f"{name} cannot be enforced: a repeated key would count for minProperties. Use required."
            )
        return rule

    def _matcher(self, rules: list[str], name: str) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary, "\n".join(rules), log_level=0)
        if matcher.is_error():
            lines = matcher.get_error().partition("   1 | ")[0].rpartition("JSON schema: ")[2]
            reason = " ".join(lines.split())[:300]
            raise UserError(f"{name} cannot be enforced ({reason}). Change or remove that part of it.")
        return matcher

    def _special_id(self, tag: str) -> int | None:
        """llguidance takes an added token of this form for a special one, which no text matches."""
        index = self._tokenizer.backend.token_to_id(tag)
        return index if index is not None and self.vocabulary.is_special_token(index) else None

    def _tag(self, tag: str) -> str:
        index = self._special_id(tag)
        return json.dumps(tag) if index is None else f"<[{index}]>"

    def _text_through(self, rule: str, tag: str) -> list[str]:
        """Rules for any text up to the first such tag, and that tag."""
        through = ANY + tag.replace("/", r"\/")
        if self._special_id(tag) is None:
            return [f"{rule}[lazy]: /{through}/"]
        return [f"{rule}: {rule.upper()} {self._tag(tag)}", f"{rule.upper()}: TEXT & ~/{through}{ANY}/"]


def read_schema(path: str | None) -> Schema | None:
    if path is None:
        return None
    if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises if this is a long schema itself)
        raise UserError(f"task.schema: there is no file {path[:80]}. Name a JSON Schema's file.")
    return read_json(Path(path))


def _counts_free_keys(schema: Any) -> bool:
    """Whether some object needs two or more keys of the model's own choice."""
    if isinstance(schema, list):
        return any(map(_counts_free_keys, schema))
    if not isinstance(schema, dict):
        return False
    least = schema.get("minProperties")
    if isinstance(least, int) and least > len(schema.get("required") or ()) + 1:
        return True
    return any(map(_counts_free_keys, schema.values()))
