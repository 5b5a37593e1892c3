"""Tokens to pieces of text that are safe to show."""

from collections.abc import Sequence
from typing import Protocol

CONTEXT_TOKENS = 4


class Vocabulary(Protocol):
    """As much of a tokenizer as decoding needs."""

    @property
    def stop_ids(self) -> frozenset[int]: ...

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str: ...


class TextStream:
    """Holds back half a character, and what may be the start of a stop string."""

    def __init__(self, tokenizer: Vocabulary, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.tokenizer, self.stop = tokenizer, stop
        self.stopped = False
        # A token's text depends on the ones before it: some tokenizers drop a leading space.
        self._context = list(prompt[-CONTEXT_TOKENS:])
        # Half a character spoils the bytes after it.
        while tokenizer.decode(self._context).startswith("\ufffd"):
            del self._context[0]
        self._pending: list[int] = []
        self._held = ""

    def push(self, tokens: Sequence[int], last: bool = False) -> str:
        """The text that is certain now. After the `last` tokens, nothing is held back."""
        self._pending += tokens
        known = len(self.tokenizer.decode(self._context))
        text = self.tokenizer.decode(self._context + self._pending)[known:] + self._hidden_stop(tokens)
        certain = text if last else text.rstrip("\ufffd")
        whole = self._held + certain
        if found := [whole.index(stop) for stop in self.stop if stop in whole]:
            self.stopped = True
            return whole[: min(found)]
        if text and certain == text:
            self._context, self._pending, self._held = self._pending, [], whole
        cut = len(self._held) - (0 if last else unfinished_length(self._held, self.stop))
        piece, self._held = self._held[:cut], self._held[cut:]
        return piece

    def _hidden_stop(self, tokens: Sequence[int]) -> str:
        """A special token has no text, unless a stop string spells it."""
        if not self.stop or self.tokenizer.decode(tokens):
            return ""
        spelling = self.tokenizer.decode(tokens, False)
        return spelling if any(spelling in stop for stop in self.stop) else ""


def unfinished_length(text: str, marks: Sequence[str]) -> int:
    """How much of the text's end may be the start of one of the marks."""
    return max((size for mark in marks for size in range(len(mark)) if text.endswith(mark[:size])), default=0)
